"""The runs of every release open and resume."""

from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback

import lightning_tasks as lt
from benchmarks.short_runs.results import assert_identical, metric_lines, training_state
from lightning_tasks.storage.checkpoint_format import read_checkpoint
from tests.release.folders import default_folders
from tests.release.runs import COMMANDS, STOPPED_AT, add_shuffle, run_folder, unpack
from tests.support import DATA

RELEASES = sorted((DATA / "releases").iterdir())
RUNS = [path for release in RELEASES for name in COMMANDS if (path := release / f"{name}.tar.xz").exists()]


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_command_finds_the_same_folder(release):
    released = yaml.safe_load((release / "folders.yaml").read_text())
    assert [*default_folders().values()] == [*released.values()]


@pytest.fixture
def state_at_start(monkeypatch):
    """Has ``fit`` save all that it has restored, before it takes a step."""
    fit, saver = Trainer.fit, LambdaCallback(on_train_start=lambda trainer, _: trainer.save_checkpoint("start.ckpt"))

    def fit_and_save(trainer, *args, **kwargs):
        trainer.callbacks.append(saver)
        fit(trainer, *args, **kwargs)

    monkeypatch.setattr(Trainer, "fit", fit_and_save)
    return lambda: torch.load("start.ckpt", weights_only=True)


def whole_state(checkpoint):
    data = {key: value for key, value in checkpoint.items() if key.endswith("DataModule")}
    return training_state(checkpoint) | data | {"hyper_parameters": dict(checkpoint["hyper_parameters"])}


@pytest.mark.parametrize("archive", RUNS, ids=lambda path: f"{path.parent.name}-{path.name.partition('.')[0]}")
def test_a_stopped_run_resumes_with_the_same_command(archive, command, state_at_start):
    unpack(archive)
    name = archive.name.partition(".")[0]
    add_shuffle(1), add_shuffle(2)
    run = run_folder()
    stored = read_checkpoint(run / "checkpoints/last.ckpt")
    loaded = lt.load(run / "checkpoints/last.ckpt", "live")
    assert not loaded.training
    assert_identical(type(loaded).load_from_checkpoint(run / "checkpoints/last.ckpt").state_dict(), loaded.state_dict())

    printed = command(*COMMANDS[name]).out
    assert f"Resuming from {run}/checkpoints/last.ckpt at step {STOPPED_AT}." in printed and "not exact" not in printed
    restored = state_at_start()
    restored["hyper_parameters"] = {key: restored["hyper_parameters"][key] for key in stored["hyper_parameters"]}
    assert_identical(whole_state(restored), whole_state(stored))  # but for settings that have been added since
    logged = metric_lines(run)
    Path("continued.jsonl").replace(run / "metrics.jsonl")
    released = metric_lines(run)
    assert [(line["step"], line["samples"], *line) for line in logged] == [
        (line["step"], line["samples"], *line) for line in released
    ]
    # The release may have run on another processor, which rounds differently. In CMA-ES that turns the eigenvectors of
    # a covariance whose eigenvalues are nearly equal, and so draws other members.
    if not name.startswith("memory"):
        assert logged == [pytest.approx(line, rel=1e-3, abs=1e-5) for line in released]


@pytest.mark.parametrize("archive", RUNS, ids=lambda path: f"{path.parent.name}-{path.name.partition('.')[0]}")
def test_a_released_runs_config_is_still_a_config(archive, command):
    unpack(archive)
    assert "class_path" in command("fit", f"--config={run_folder()}/config.yaml", "--print_config", "--fresh").out


@pytest.mark.parametrize("name", ["lorenz", "vision"])
def test_a_released_runs_config_starts_another_run_though_defaults_have_changed(name, command):
    unpack(max(archive for archive in RUNS if archive.name.partition(".")[0] == name))
    command("fit", f"--config={run_folder()}/config.yaml", "--name=again", "--trainer.max_steps=1")
