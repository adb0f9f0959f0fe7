"""The manual's examples run, and its commands and links are valid."""

import re
import shlex
from pathlib import Path

import pytest
from torch import nn

from lightning_tasks.api.options import Request
from lightning_tasks.api.settings import Settings
from lightning_tasks.cli.commands.go.train import FLAGS
from lightning_tasks.cli.commands.training import _parse
from tests.callbacks import stranger
from tests.callbacks.test_battery import CLASSES
from tests.support import ROOT, weights_differ

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    for page in PAGES:
        for index, code in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)):
            yield pytest.param(code, id=f"{page.stem}-{index}")


def users_module():
    module = stranger.Stranger()
    module.layers[1] = nn.BatchNorm1d(8)
    return module


@pytest.mark.parametrize("code", list(blocks("python")))
def test_python_example(code):
    names = {"module": users_module(), "dataset": stranger.dataset()}
    names |= {"train_loader": stranger.loader(), "val_loader": stranger.val_loader()}
    exec(code, names)
    if "fit(module" in code:
        assert weights_differ(users_module().state_dict(), names["module"].cpu().state_dict())
    elif "lt.fit" in code:
        assert names["run"].latest["step"] in (2, 20)
        assert names["eviction"].cache.nbytes if "evicting" in code else not names["task"].training


@pytest.mark.parametrize("code", list(blocks("sh")))
def test_commands_have_valid_options(code, command):
    text = code.replace("\\\n", " ").replace("$scale", "8")
    commands = re.findall(r"lightning[-_]tasks (fit|validate|test|predict|export) ([^;\n]*)", text)
    own = re.findall(r"lightning-tasks (go|lorenz|handwriting|memory) (\w+) ?([^#\n]*)", text)
    assert commands or own or "make " in code
    for workload, name, options in own:
        for flag in re.findall(r"(?<!\S)--?([a-z][\w-]*)", options):
            assert f"--{flag} " in command(workload, name, "--help").out
    for name, options in commands:
        arguments = _parse(name, shlex.split(options))
        of_run = "memory.yaml" if "runs/memory" in options else "go.yaml"
        settings = Settings(Request.of(arguments.configs or [of_run], arguments.overrides).options)
        assert settings.build_callbacks() or settings.build("data")


@pytest.mark.parametrize("code", list(blocks("yaml")))
def test_config_example(code, command):
    Path("more.yaml").write_text(code)
    preset = next(iter(re.findall(r"# on top of (\S+)", code)), "go.yaml")
    options = [f"--config={preset}", "--config=more.yaml", "--trainer.fast_dev_run=true"]
    assert "trial passed" in command("fit", *options).out


def test_every_flag_of_go_train_is_in_the_manual_with_its_key():
    text = (ROOT / "docs/katago.md").read_text(encoding="utf-8")
    for name, flag in FLAGS.items():
        is_loss_setting = flag.key == f"model.{name.replace('-', '_')}"
        assert is_loss_setting or (f"`-{name}`" in text and f"{flag.key or ''}`" in text), name


def test_every_callback_has_a_section():
    text = (ROOT / "docs/callbacks.md").read_text(encoding="utf-8")
    assert all(f"\n## {cls.__name__}\n" in text for cls in CLASSES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target
