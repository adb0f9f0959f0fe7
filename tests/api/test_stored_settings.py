"""A run resumes with its stored settings, so a preset or a default can change without touching it."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml

from benchmarks.short_runs.inputs import QUICK_GO
from benchmarks.short_runs.results import assert_same_run, checkpoint_of
from lightning_tasks.settings import options
from lightning_tasks.storage.checkpoint_format import ENTRY
from tests.go.support import V117
from tests.support import as_options, quick_go


@pytest.fixture
def preset(monkeypatch, tmp_path):
    """A copy of go.yaml that counts as a packaged preset, and that a test can edit."""
    packaged = options.PRESET_FOLDER / "go.yaml"
    monkeypatch.setattr(options, "PRESET_FOLDER", tmp_path)
    return Path(shutil.copy(packaged, "go.yaml"))


def edit(path, **replacements):
    text = path.read_text()
    for old, new in replacements.values():
        assert old in text
        text = text.replace(old, new)
    path.write_text(text)


def printed_config(command, *arguments):
    return yaml.safe_load(command("fit", *arguments, "--print_config").out)


def test_a_run_keeps_the_recipe_that_its_preset_had(command, preset):
    command("fit", *quick_go("--name=unbroken", steps=6))
    command("fit", *quick_go("--name=old", steps=3))
    edit(
        preset,
        a=("optimizer: muon", "optimizer: normuon"),
        b=("factor: 48", "factor: 9"),
        c=("swa:", "ema: {decay: 0.5, validate: false}\nswa:"),
    )
    assert "keeps its stored model.optimizer, staged_lr.scale" in command("fit", *quick_go("--name=old", steps=6)).out
    assert torch.equal(
        *(checkpoint_of(f"runs/{name}")["state_dict"]["network.conv_spatial.weight"] for name in ("old", "unbroken"))
    )
    branch = printed_config(command, *quick_go("--name=branch", "--ckpt_path=runs/old/checkpoints/last.ckpt"))
    fresh = printed_config(command, *quick_go("--name=old", "--fresh"))
    assert [config["model"]["init_args"]["optimizer"] for config in (branch, fresh)] == ["muon", "normuon"]
    assert branch["ema"] is None and fresh["ema"] is not None


def test_its_length_is_the_stored_one_unless_that_was_given_for_once(command, preset):
    arguments = ["--config=go.yaml", *as_options(QUICK_GO)]
    edit(preset, a=("max_steps: 1800", "max_steps: 2"))
    command("fit", *arguments, "--name=whole")
    command("fit", *arguments, "--name=cut", "--trainer.max_steps=1")
    edit(preset, a=("max_steps: 2", "max_steps: 3"))
    assert [
        printed_config(command, *arguments, f"--name={name}")["trainer"]["max_steps"] for name in ("whole", "cut")
    ] == [2, 3]


def test_an_own_config_keeps_a_default_that_has_changed_but_not_a_line_that_was_deleted(command):
    mine = {"model": {"class_path": "GoTask", "init_args": {"seki_loss_scale": 3}}, "data": "GoDataModule"}
    Path("mine.yaml").write_text(yaml.safe_dump(mine))
    arguments = ["--config=mine.yaml", "--name=a", "--trainer.max_steps=1", "--trainer.limit_val_batches=1"]
    command("fit", *arguments)
    checkpoint = checkpoint_of("runs/a")
    checkpoint[ENTRY]["config"]["model"]["init_args"]["value_loss_scale"] = 0.125  # as if that had been the default
    checkpoint[ENTRY]["config"]["trainer"]["callbacks"] = [{"class_path": "evil.Callback"}]
    torch.save(checkpoint, "runs/a/checkpoints/last.ckpt")
    Path("mine.yaml").write_text("model: GoTask\ndata: GoDataModule")
    model = printed_config(command, *arguments)["model"]["init_args"]
    assert (model["value_loss_scale"], model["seki_loss_scale"]) == (0.125, 1)
    assert printed_config(command, "--config=go.yaml", "--name=a")["trainer"]["callbacks"] is None


def test_a_setting_without_effect_is_refused(command):
    for flag in ("--model.attn_logit_penalty_coeff=2", "--data.sgf_rules=chinese"):
        assert f"{flag[2:].partition('=')[0]}: has no effect, as" in command("fit", *quick_go(flag), expect=2).err
    assert not Path("runs").exists()
    command("fit", *quick_go("--name=a", "--model.optimizer=adamw", steps=1))
    command("fit", "--config=runs/a/config.yaml", "--name=b")  # which has the preset's factor for Muon
    assert_same_run("runs/a", "runs/b")
    Path("mine.yaml").write_text("model: {kind: b4c32}")  # which the later flag makes needless
    start = f"--model.init_from={V117 / 'import/v10/model.bin.gz'}"
    command(
        "fit",
        "--config=go.yaml",
        "--config=mine.yaml",
        start,
        "--trainer.fast_dev_run=true",
        f"--data.path={QUICK_GO['data.path']}",
    )
    finished = command("fit", *quick_go("--name=a", "--model.value_loss_scale=2", steps=1), expect=2)
    assert "model.value_loss_scale was 0.6 and is now 2.0, but the run is finished" in finished.err


def test_a_trained_network_starts_at_a_low_rate(command):
    start = f"--model.init_from={V117 / 'import/v10/model.bin.gz'}"
    assert printed_config(command, "--config=go.yaml", start)["staged_lr"]["scale"] == 1
    assert printed_config(command, "--config=go.yaml", start, "--staged_lr.scale=4")["staged_lr"]["scale"] == 4
    assert printed_config(command, "--config=go.yaml")["staged_lr"]["scale"][0]["factor"] == 48


def test_a_test_is_never_of_data_that_the_run_has_used(command):
    rows, other = QUICK_GO["data.path"], V117.parent / "shuffled-2024/val/data0.npz"
    shutil.copy(rows, "copy.npz")
    assert "is the training data too" in command("fit", *quick_go("--data.val_path=copy.npz"), expect=2).err
    command("fit", *quick_go("--name=a", steps=1))
    assert "there is no test split" in command("test", "--from=runs/a", expect=2).err
    assert "trained or validated on" in command("test", "--from=runs/a", f"--data.test_path={rows}", expect=2).err
    scores = [command("test", "--from=runs/a", f"--data.{key}={other}").out for key in ("path", "test_path")]
    assert len({text[text.index("Device") :] for text in scores}) == 1
