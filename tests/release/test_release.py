"""The two promises: programs written against a release keep working, and its runs go on."""

import re
import tarfile
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback

import lightning_tasks as lt
from tests.release import surface
from tests.release.runs import COMMANDS, STOPPED_AT, add_shuffle, run_folder
from tests.support import DATA, assert_identical, checkpoint_of, metric_lines, training_state

pytestmark = pytest.mark.parametrize("release", sorted((DATA / "releases").iterdir()), ids=lambda path: path.name)
# Neither changes anything on a machine without a GPU. docs/guides/devices.md says how to get the old behaviour.
NEW_DEFAULTS = [("device", "cpu", "auto"), ("devices", "auto", "1")]
# Of `go loop`, and for new folders only. docs/workloads/selfplay.md has the old flags.
NEW_DEFAULTS += [
    ("generations", "16", None),
    ("visits", "24", "48"),
    ("games", "160", "120"),
    ("gate-games", "40", "20"),
]
# Of handwriting-laptop.yaml, and for new runs only. docs/workloads/handwriting-model.md has the old flag.
NEW_DEFAULTS += [("monitor", "val/loss", "train/loss")]
# A preset that has a better recipe now. Its runs go on with the earlier one, which has this name.
RENAMED = {"vision-fashion-mnist.yaml": "vision-fashion-mnist-sgd.yaml"}


def pinned(release, part):
    return yaml.safe_load((release / f"{part}.yaml").read_text())


def unmet(released, now, where=""):
    """Keys may be added, and the released ones keep their values."""
    if not (isinstance(released, dict) and isinstance(now, dict)):
        is_kept = released == now or (where.rpartition("/")[2], released, now) in NEW_DEFAULTS
        return [] if is_kept else [f"{where} was {released} and is {now}"]
    return [line for key in released for line in unmet(released[key], now.get(key, "gone"), f"{where}/{key}")]


def takes_the_same_calls(released, now):
    """Parameters may be added if they are optional and move no released one."""
    positional = [parameter for parameter in released if not parameter.startswith("*")]
    is_optional = all("=" in new or re.match(r"\*+\w", new) for new in {*now} - {*released})
    return now[: len(positional)] == positional and {*released} <= {*now} and is_optional


@pytest.mark.figures
def test_signatures(release):
    for name, released in pinned(release, "signatures").items():
        now = surface.parameters_of(resolve_name(name))
        assert released is None or takes_the_same_calls(released, now), name


@pytest.mark.parametrize("part", [surface.flags, surface.presets, surface.folders], ids=lambda part: part.__name__)
def test_command_line(release, part):
    released = {RENAMED.get(name, name): value for name, value in pinned(release, part.__name__).items()}
    assert unmet(released, part()) == []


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


@pytest.mark.parametrize("name", COMMANDS)
def test_a_stopped_run_goes_on_with_the_same_command(release, name, command, state_at_start):
    with tarfile.open(release / f"{name}.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # since Python 3.11.4
        archive.extractall()
    add_shuffle(1), add_shuffle(2)
    run = run_folder()
    stored = checkpoint_of(run)
    assert not lt.load(run).training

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
    if name != "memory":
        assert logged == [pytest.approx(line, rel=1e-3, abs=1e-5) for line in released]
