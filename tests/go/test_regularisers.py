"""The two terms that join the gradient but not the loss: the penalty on attention logits, and distillation."""

import shutil
from pathlib import Path

import pytest
import torch

import lightning_tasks as lt
from benchmarks.short_runs.commands import shortened
from benchmarks.short_runs.inputs import SAMPLE_FILES, write_games
from benchmarks.short_runs.results import assert_same_run, checkpoint_of, metric_lines
from lightning_tasks.datamodules import GoDataModule
from lightning_tasks.datamodules.go import rows
from lightning_tasks.go.distillation import judgement_loss
from lightning_tasks.go.teacher import Teacher
from tests.go.support import EXPORT
from tests.processes import start_command
from tests.support import as_options

pytestmark = pytest.mark.slow
START = EXPORT / "trained-b2c16-swa/model.bin.gz"


def unpacked(path):
    batch = GoDataModule(path, val_fraction=0).example_batch(48)
    return rows.unpack_inputs(batch), rows.unpack_targets(batch)


def drift_of(outputs, inputs, targets):
    return judgement_loss(outputs, 15, inputs, Teacher(START, only_played=True).lesson(inputs), targets.columns)


def test_distillation_sees_what_the_engine_reads_and_only_on_rows_from_records():
    inputs, targets = unpacked(write_games())
    teacher = lt.load(START)(*inputs)[0]
    assert drift_of(teacher, inputs, targets).item() == pytest.approx(0, abs=1e-4)
    read = {"value": [0], "misc": [0, 1, 2, 3], "moremisc": [0, 1], "ownership": [0], "policy": [(0, -1), (5, -1)]}
    for name, place in [(name, place) for name, places in read.items() for place in places]:
        moved = getattr(teacher, name).clone()
        moved[(slice(None), *(place if name == "policy" else [place]))] += 2
        assert drift_of(teacher._replace(**{name: moved}), inputs, targets) > 0.1, (name, place)
    targets.columns[:, 27] = 1
    assert drift_of(teacher._replace(value=-teacher.value), inputs, targets) == 0


def test_fine_tuning_learns_the_moves_and_keeps_the_rest():
    inputs, targets = unpacked(write_games())
    settings = {"model.init_from": START, "data.path": "games.sgfs", "data.batch_size": 16, "data.val_fraction": 0}
    settings |= {"trainer.max_steps": 70, "staged_lr.scale": 300, "data.random_symmetry": False}
    settings["checkpoint.monitor"] = None
    drift = []
    for scale in (4, 0):
        run = lt.fit(
            "go-finetune.yaml", settings | {"model.distillation_scale": scale, "trainer.log_every_n_steps": 10}
        )
        curve = [line["train/p0loss"] for line in metric_lines(run.path) if "train/p0loss" in line]
        assert curve[-1] < curve[0] - 0.5
        drift.append(drift_of(lt.load(run.path)(*inputs)[0], inputs, targets))
    assert drift[0] < drift[1] / 3


def test_distillation_needs_a_start_and_games(command):
    assert "model.init_from: give the network" in command("fit", "--config=go-finetune.yaml", expect=2).err
    assert "data.path: give" in command("fit", "--config=go-finetune.yaml", f"--model.init_from={START}", expect=2).err
    options = ["--config=go.yaml", "--model.distillation_scale=1", f"--data.path={SAMPLE_FILES[0]}"]
    assert "model.distillation_scale: needs the network" in command("fit", *options, expect=2).err


@pytest.mark.parametrize("ranks", [1, 2])
def test_both_resume_exactly_without_the_starting_file(command, ranks):
    settings = shortened("go-transformer.yaml") | {"data.path": write_games(), "trainer.limit_train_batches": 3}
    command("go", "export", lt.fit("go-transformer.yaml", settings).path, "start.bin.gz")
    settings |= {"model.init_from": "start.bin.gz", "model.optimizer": "normuon", "model.distillation_scale": 1}
    settings |= {"model.attn_logit_penalty_cap": 0.1, "trainer.max_steps": 5, "trainer.log_every_n_steps": 1}
    settings |= {"staged_lr.scale": 10000}  # so that the network leaves its teacher within five steps
    fit = ["fit", "--config=go-transformer.yaml", *as_options(settings), "--checkpoint.longterm_every_n_steps=2"]
    start_command(*fit, "--name=unbroken", ranks=ranks).finish()
    last = [line for line in metric_lines("runs/unbroken") if "train/loss" in line][-1]
    assert min(last[f"train/{name}"] for name in ("alogitpen", "alogitubmax_batch", "distloss")) > 1e-6
    shutil.copytree("runs/unbroken", "runs/resumed")
    shutil.copy("runs/unbroken/checkpoints/longterm-step-000000002.ckpt", "runs/resumed/checkpoints/last.ckpt")
    Path("start.bin.gz").unlink()
    shutil.rmtree("runs/.go-cache")
    assert "at step 2" in start_command(*fit, "--name=resumed", ranks=ranks).finish()
    assert_same_run("runs/resumed", "runs/unbroken")

    # KataGo's Muon orders its state by shape on several devices, and is read in either order.
    command("go", "convert", "runs/unbroken", "theirs.ckpt")
    theirs, ours = torch.load("theirs.ckpt")["optimizer"], checkpoint_of("runs/unbroken", "best")["optimizer_states"][0]
    assert [group["group_name"] for group in theirs["param_groups"]][:3] == ["input", "normal", "normal_attn"]
    shapes = [theirs["state"][index]["momentum_buffer"].shape for index in theirs["param_groups"][1]["params"]]
    assert len(theirs["state"]) == len(ours["state"]) and (shapes == sorted(shapes, reverse=True)) == (ranks == 2)
    flags = ["-traindir=train", "-initial-checkpoint=theirs.ckpt", "-use-normuon", "-batch-size=2"]
    flags += [f"-datadir={EXPORT.parent}/shuffled-2024", "--trainer.max_steps=1", "-max-val-samples=2"]
    assert "with its weights, counters, optimiser" in command("go", "train", *flags).out
