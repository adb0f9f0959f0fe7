import errno
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

import lightning_tasks as lt
from benchmarks.short_runs.results import assert_same_run, checkpoint_of, metric_lines, weights_differ
from lightning_tasks import InputError, RunFailed
from lightning_tasks.callbacks import SafeCheckpoint
from lightning_tasks.cli.main import main
from lightning_tasks.core import locking
from lightning_tasks.runtime.divergence import LossWatch
from tests.callbacks.user_module import UserModule, loader, val_loader
from tests.processes import Job, start_command
from tests.runtime.support import with_file_size_limit
from tests.support import DATA, quick_go, quiet_trainer

pytestmark = pytest.mark.slow


def fit(checkpoint, *others, **settings):
    trainer = quiet_trainer(**{"max_epochs": 2} | settings, callbacks=[checkpoint, *others], enable_checkpointing=True)
    trainer.fit(UserModule(), loader(), val_loader(), ckpt_path=checkpoint.resume_path())
    return trainer


def steps_by_name(folder):
    return {path.stem: torch.load(path, weights_only=True)["global_step"] for path in Path(folder).glob("*.ckpt")}


def test_which_files_are_kept():
    checkpoint = SafeCheckpoint("run", every_n_steps=2, keep_earlier=2, longterm_every_n_steps=7)
    sound = LossWatch.of(fit(checkpoint)).sound_step
    assert steps_by_name("run") == {
        f"earlier-step-{sound:09d}": sound,  # a divergence would go back to it
        "last": 20,
        "best": checkpoint.best_step,
        "earlier-step-000000018": 18,
        "earlier-step-000000016": 16,
        "longterm-step-000000007": 7,
        "longterm-step-000000014": 14,
    }


def test_saving_by_the_clock():
    fit(SafeCheckpoint("run", every_minutes=1e-9, keep_earlier=99, longterm_every_hours=1e-12), max_steps=3)
    assert sorted(steps_by_name("run").values()) == [1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize(("mode", "choose"), [("min", min), ("max", max)])
def test_best_has_the_best_score_also_over_a_resume(command, mode, choose):
    options = [
        "--name=a",
        "--trainer.val_check_interval=2",
        "--checkpoint.monitor=val/vloss",
        f"--checkpoint.mode={mode}",
    ]
    for steps in (4, 8):
        command("fit", *quick_go(*options, steps=steps))
    best = choose((line for line in metric_lines("runs/a") if "val/vloss" in line), key=lambda line: line["val/vloss"])
    assert checkpoint_of("runs/a", "best")["global_step"] == best["step"]


def test_a_plain_trainer_does_not_overwrite_another_run():
    fit(SafeCheckpoint("run"))
    trainer = quiet_trainer(max_epochs=1, callbacks=[SafeCheckpoint("run")], enable_checkpointing=True)
    with pytest.raises(InputError, match="resume_path"):
        trainer.fit(UserModule(), loader(), val_loader())


def flip_a_byte(data):
    return (
        data[: len(data) // 2]
        + bytes(byte ^ 0xFF for byte in data[len(data) // 2 :][:200])
        + data[len(data) // 2 + 200 :]
    )


@pytest.mark.parametrize(
    "damage", [lambda data: data[:1000], lambda data: b"", flip_a_byte], ids=["cut", "empty", "changed"]
)
def test_a_damaged_last_checkpoint_gives_way_to_the_one_before(command, damage):
    options = quick_go("--checkpoint.every_n_steps=2", "--checkpoint.monitor=null", steps=6)
    command("fit", *options, "--name=whole")
    shutil.copytree("runs/whole", "runs/damaged")
    last = Path("runs/damaged/checkpoints/last.ckpt")
    last.write_bytes(damage(last.read_bytes()))
    assert "last.ckpt is damaged; using earlier-step-000000004.ckpt" in command("fit", *options, "--name=damaged").out
    assert_same_run("runs/damaged", "runs/whole")


def test_with_no_whole_checkpoint_nothing_is_overwritten(command):
    command("fit", *quick_go("--name=a"))
    for path in Path("runs/a/checkpoints").glob("*.ckpt"):
        path.write_bytes(b"damaged")
    assert "last.ckpt: damaged" in command("fit", *quick_go("--name=a"), expect=2).err
    assert metric_lines("runs/a")


class Poison(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step == 8:
            next(module.parameters()).data.fill_(torch.nan)


def test_weights_that_are_not_finite_never_replace_a_good_file():
    with pytest.raises(
        RunFailed, match=r"layers\.0\.weight is not finite at step 10\. The run will resume from step 6,"
    ):
        fit(SafeCheckpoint("run", every_n_steps=2), Poison(), limit_val_batches=0)
    assert steps_by_name("run") == {"last": 6} | {f"earlier-step-{step:09d}": step for step in (2, 4, 6)}
    assert steps_by_name("run/diverged-1") == {"last": 8}  # no finite loss has come of these weights


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_diverged_run_exits_with_1(ranks):
    options = quick_go("--name=a", "--checkpoint.every_n_steps=2", f"--trainer.callbacks={__name__}.Poison", steps=12)
    output = start_command("fit", *options, ranks=ranks).finish(expect=1)
    assert "Training diverged" in output and "Traceback" not in output
    assert 0 < checkpoint_of("runs/a")["global_step"] < 8


def test_a_full_disk_leaves_the_old_file_whole(command):
    command("fit", *quick_go("--name=a"))
    last = Path("runs/a/checkpoints/last.ckpt")
    before, longer = last.read_bytes(), ["fit", *quick_go("--name=a", steps=8)]
    output = Job(with_file_size_limit, len(before) // 2, main, longer).finish(expect=1)
    assert ".ckpt: cannot be written" in output and "Traceback" not in output
    assert last.read_bytes() == before and not list(last.parent.glob("*.partial"))
    assert "at step 4." in command(*longer).out


def test_an_unwritable_folder_is_refused_before_training(command, monkeypatch):
    Path("file").touch()
    assert (
        "file/run: cannot be written" in command("fit", *quick_go("--trainer.default_root_dir=file/run"), expect=2).err
    )

    # Permission bits would not stop a test that runs as root.
    def denied(path):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(locking, "atomic_write", denied)
    assert "cannot be written (Permission denied)" in command("fit", *quick_go("--name=a"), expect=2).err


def test_a_second_process_is_refused_and_a_killed_one_is_not_in_the_way(command):
    options = ["--name=a", "--data.num_workers=1", "--checkpoint.every_n_steps=5"]
    job = start_command("fit", *quick_go(*options, steps=10**6))
    job.wait_until(Path("runs/a/checkpoints/last.ckpt").exists)
    try:
        assert "another process is training" in command("fit", *quick_go(*options, "--fresh"), expect=2).err
    finally:
        job.kill()
    # At once, while the killed run's loader worker is still alive.
    assert "Resuming" in command("fit", *quick_go(*options, "--time_limit=0.001", steps=10**6)).out


class TestFormat1:
    """A run folder written by the first release."""

    @pytest.fixture
    def run(self):
        return shutil.copytree(DATA / "format-1", "old")

    def test_gives_its_logged_score(self, command, run):
        logged = metric_lines(run)[-1]
        command("validate", "--from", run)
        scored = metric_lines(run)[-1]
        assert scored["weights"] == "averaged"
        assert scored["val/loss"] == pytest.approx(logged["val/loss"], rel=1e-5)  # made on another processor

    def test_loads(self, run):
        assert weights_differ(lt.load(run, "live").state_dict(), lt.load(run, "averaged").state_dict())

    def test_resumes_with_all_of_its_state(self, command, run):
        options = ["--config", f"{run}/config.yaml", "--trainer.default_root_dir", run, "--trainer.max_steps=13"]
        assert "at step 7." in command("fit", *options).out
        resumed, expected = checkpoint_of(run), torch.load(f"{run}/continued-to-step-13.ckpt", weights_only=True)
        torch.testing.assert_close(resumed["state_dict"], expected["state_dict"], rtol=1e-5, atol=1e-5)
        for name in ("SWASnapshots", "EMA", "Lookahead", "AdaptiveWeightDecay", "BatchRenormSchedule"):
            torch.testing.assert_close(resumed["callbacks"][name], expected["callbacks"][name], rtol=1e-5, atol=1e-5)

    def test_a_later_format_is_refused(self, command, run):
        checkpoint = checkpoint_of(run)
        checkpoint["lightning_tasks"]["format_version"] += 1000
        torch.save(checkpoint, "future.ckpt")
        assert "Upgrade lightning-tasks" in command("validate", "--from=future.ckpt", expect=2).err


def test_a_module_whose_hyperparameters_are_not_plain_resumes_if_the_user_trusts_them():
    for steps in (2, 4):
        module, checkpoint = UserModule(), SafeCheckpoint("run")
        module.save_hyperparameters({"folder": Path("data")})
        trainer = quiet_trainer(max_steps=steps, callbacks=[checkpoint], enable_checkpointing=True)
        trainer.fit(module, loader(), val_loader(), ckpt_path=checkpoint.resume_path(), weights_only=False)
    assert trainer.ckpt_path == checkpoint.store.last
