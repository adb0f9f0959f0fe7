"""Change one word of the command, lose nothing, and gain exact resume."""

import os
import signal
from importlib import import_module
from pathlib import Path

import pytest
import torch

from benchmarks.short_runs.results import assert_identical, assert_same_run, checkpoint_of, metric_lines, weights_differ
from lightning_tasks.cli.main import main
from tests.own_project.projects import NAMES, SAVED, Accident, fit_with_lightning, lightning_cli, ours
from tests.processes import Job, ddp_options

pytestmark = pytest.mark.slow
LAST = "runs/a/checkpoints/last.ckpt"


@pytest.mark.parametrize("name", NAMES)
def test_every_command_gives_lightning_clis_result_from_its_saved_config(name, command):
    theirs = fit_with_lightning(name)
    saved = Path(SAVED).read_text()
    outcome = command("fit", *ours(name), "--name=a")
    assert outcome.err == "" and "Trainable params" in outcome.out
    assert_identical(checkpoint_of("runs/a")["state_dict"], theirs.model.state_dict())
    assert "is finished" in command("fit", *ours(name), "--name=a").out

    (their_file,) = Path(SAVED).parent.glob("checkpoints/*.ckpt")
    for stage in ("validate", "test"):
        expected = lightning_cli(name, stage, "-c", SAVED, "--ckpt_path", their_file).trainer.callback_metrics
        command(stage, *ours(name), "--name=a", "--ckpt_path=last")
        assert expected and {key: metric_lines("runs/a")[-1][key] for key in expected} == expected

    expected = lightning_cli(name, "predict", "-c", SAVED, "--ckpt_path", their_file).trainer.predict_loop.predictions
    Path("written.pt").unlink(missing_ok=True)
    command("predict", *ours(name), "--name=a", "--ckpt_path=last")
    (written,) = [path for path in (Path("written.pt"), Path("runs/a/predictions.pt")) if path.exists()]
    assert_identical(torch.load(written, weights_only=True), expected)
    assert (written.name == "written.pt") == (name == "finetuner") and Path(SAVED).read_text() == saved

    (cls,) = [own for key, own in vars(import_module(name)).items() if key.lower() == name]
    assert_identical(cls.load_from_checkpoint(LAST, weights_only=True).state_dict(), theirs.model.state_dict())
    # The run's own config names its classes, and repeats it.
    command("fit", "--config=runs/a/config.yaml", "--name=b")
    assert_identical(checkpoint_of("runs/b")["state_dict"], theirs.model.state_dict())


def test_shuffling_and_workers_give_lightning_clis_weights_too(command):
    theirs = fit_with_lightning("classifier", "--data.shuffle=true", "--data.num_workers=2")
    command("fit", *ours("classifier"), "--name=a")
    assert_identical(checkpoint_of("runs/a")["state_dict"], theirs.model.state_dict())
    assert checkpoint_of("runs/a")["optimizer_states"][0]["param_groups"][0]["lr"] == 0.025


def in_own_process_group(args):
    os.setpgrp()
    return main(args)


def start(name, run, ranks):
    options = ["--data.shuffle=true", "--data.num_workers=2", "--checkpoint.every_n_steps=1", f"--name={run}"]
    options += [f"--trainer.callbacks+={Accident.__module__}.Accident", *ddp_options(ranks)]
    options += ["--trainer.strategy=ddp_find_unused_parameters_true"] * (name == "gan" and ranks > 1)
    return Job(in_own_process_group, ["fit", *ours(name), *options], ranks=ranks)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", NAMES)
def test_a_run_that_is_killed_within_an_epoch_ends_as_an_unbroken_one(name, ranks):
    fit_with_lightning(name, "--trainer.limit_val_batches=1")
    start(name, "unbroken", ranks).finish()
    Path("accident").write_text("1 3 SIGKILL")
    assert -signal.SIGKILL in start(name, "killed", ranks).statuses()
    assert weights_differ(*(checkpoint_of(f"runs/{run}")["state_dict"] for run in ("killed", "unbroken")))
    Path("accident").unlink()
    output = start(name, "killed", ranks).finish()
    assert "Resuming" in output and "not exact" not in output and "not resumable" not in output
    assert_same_run("runs/killed", "runs/unbroken")


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGINT", 130)])
def test_stock_workers_outlive_a_signal_to_the_whole_job(name, status):
    fit_with_lightning("classifier", "--trainer.max_epochs=2", "--trainer.val_check_interval=2")
    Path("accident").write_text(f"0 3 {name}")  # a validation comes before the next safe point
    output = start("classifier", "a", ranks=1).finish(expect=status)
    assert f"Stopped by {name} at step 4" in output and "Traceback" not in output
