import os
import pty
import re
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

import lightning_tasks
from benchmarks.short_runs.inputs import SAMPLE_FILES
from lightning_tasks.cli.main import main
from lightning_tasks.datamodules.go.arrays import GLOBALS, POLICY_TARGETS
from lightning_tasks.settings.options import SECTIONS, flat
from lightning_tasks.settings.presets import presets
from tests.datamodules.support import blank_rows
from tests.processes import Job
from tests.support import quick_go, sample_rows, save_rows


def test_help_presets_and_mistakes_answer_without_torch():
    Path("typo.yaml").write_text("trianer: {}")
    script = """
import sys
from lightning_tasks.cli.main import main
commands = ["--help", "--version", "presets", "presets go.yaml", "fit --config og.yaml", "fit --config typo.yaml"]
print([main(command.split()) for command in commands], {"torch", "lightning", "numpy"} & sys.modules.keys())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "[0, 0, 0, 0, 2, 2] set()"


def test_a_path_that_the_terminal_cannot_show_is_no_crash():
    command = [
        sys.executable,
        "-m",
        "lightning_tasks",
        "go",
        "shuffle",
        SAMPLE_FILES[0],
        "--out-dir=яма",
        "--min-rows=1",
    ]
    done = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, check=True)
    assert b"\\u044f" in done.stdout and Path("яма.json").exists()


def test_version_and_presets(command):
    assert command("--version").out == f"lightning-tasks {lightning_tasks.__version__}\n"
    assert [line.split()[0] for line in command("presets").out.splitlines()] == list(presets())
    assert command("presets", "go").out == presets()["go.yaml"].read_text()


@pytest.mark.parametrize("preset", presets())
def test_a_presets_help_is_one_screen_that_begins_with_the_data(preset, command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    lines = command("fit", "--config", preset, "--help").out.splitlines()
    assert len(lines) <= 32 and lines[2].split()[0] == "--data.path" and "--help all" in lines[-1]


def test_the_help_of_each_section_has_all_of_its_settings(command):
    whole = command("fit", "--config=go.yaml", "--help", "all").out
    settings = flat(yaml.safe_load(command("fit", "--config=go.yaml", "--print_config").out))
    assert [key for key in [*settings, "fresh"] if f"--{key}" not in whole and key not in SECTIONS] == []
    for section in ("model", "data", "trainer"):
        text = command("fit", "--config=go.yaml", "--help", section).out
        assert text.strip() in whole and {*re.findall(r"^  --(\w+)\.", text, re.MULTILINE)} == {section}
    assert "Did you mean model?" in command("fit", "--config=go.yaml", "--help", "modle", expect=2).err


def test_help_the_config_and_mistakes_are_answered_without_torch():
    script = """
import sys
from lightning_tasks.cli.main import main
from lightning_tasks.settings.presets import presets
asked = {"--help": 0, "--help data": 0, "--print_config": 0, "--model.lrr=1": 2, "--data.batch_size=0": 2}
asked |= {"--trainer.max_step=1": 2, "--trainer.accumulate_grad_batches=0": 2, "--ema.decay=2": 2, "--model=GoTsak": 2}
for preset in presets():
    for arguments, status in asked.items():
        assert main(["fit", "--config", preset, *arguments.split()]) == status, (preset, arguments)
        assert not {"torch", "lightning"} & sys.modules.keys(), (preset, arguments)
"""
    outcome = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert outcome.returncode == 0, outcome.stderr[-1000:]


@pytest.fixture
def bad_files():
    Path("empty").mkdir()
    Path("cut.npz").write_bytes(SAMPLE_FILES[0].read_bytes()[:5000])
    Path("model.bin.gz").write_bytes(b"\x1f\x8b")
    arrays = sample_rows()
    save_rows("mixed/a.npz", arrays)
    save_rows("mixed/b.npz", blank_rows(19))
    save_rows("lacking.npz", {name: array for name, array in arrays.items() if name != POLICY_TARGETS})
    arrays[GLOBALS][1, 1] = float("nan")
    save_rows("nan.npz", arrays)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data.path nowhere", "nowhere does not exist. Give"),
        ("--data.path empty", "empty holds no .npz files and no SGF games. Give"),
        ("--data.path=", "data.path: is empty"),
        ("--data.val_path nowhere", "data.val_path: "),
        ("--data.path cut.npz", "cut.npz: cut short"),
        ("--data.path lacking.npz", "lacking.npz: lacks policyTargetsNCMove"),
        ("--data.path mixed", "b.npz: has 19x19 tensors, but"),
        ("--data.val_path mixed/b.npz", "b.npz: has 19x19 tensors, but"),
        ("--data.path nan.npz", "nan.npz: row 1 of globalInputNC is not finite"),
        ("--data.batch_size 1e5", "data.batch_size: 100,000 is more than the"),
        ("--data.pos_len 19", "data.pos_len: is 19, but"),
        ("--model.kind b6c69", "model.kind: unknown model kind 'b6c69'. Did you mean b6c96?"),
        ("--model.kind b2c16-meta", "lacks metadataInputNC"),
        ("--model.knd b6c96", "model.knd: unknown key. Did you mean model.kind?"),
        ("--lookahed.k 3", "Did you mean lookahead?"),
        ("--model.init_from model.bin.gz", "model.bin.gz: not a whole KataGo model file"),
        ("--model.init_from cut.npz", "cut.npz: cut short, damaged or not a checkpoint"),
        ("--model.init_from mixed/a.npz", "a.npz: not a PyTorch checkpoint"),
        ("--model.init_from nowhere.ckpt", "nowhere.ckpt: no such checkpoint"),
        ("--trainer.strategy nope", "trainer: "),
        ("--name ../a", "name: got"),
        ("--from runs/a", "--model.init_from or --ckpt_path"),
        ("--config", "needs a value"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(command, bad_files, arguments, message):
    assert message in command("fit", "--config=go.yaml", *arguments.split(), expect=2).err
    assert not Path("runs").exists()


def on_a_terminal(args):
    controller, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    with os.fdopen(terminal, "w") as sys.stdout:
        status = main(args)
    sys.stdout = sys.__stdout__
    with suppress(OSError):
        while shown := os.read(controller, 4096):
            os.write(1, shown)
    return status


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_a_pipe_gets_lines(command):
    assert "step/s" in Job(on_a_terminal, ["fit", *quick_go("--name=terminal")]).finish()
    piped = command("fit", *quick_go("--name=pipe")).out
    assert "\r" not in piped and "step 4/4" in piped
