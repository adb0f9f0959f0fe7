"""Eight things that go wrong under stock Lightning, each from a public report."""

import tempfile
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from benchmarks.short_runs.results import assert_identical, checkpoint_of, metric_lines, weights_differ
from lightning_tasks import ResumableLoader, RunFailed
from lightning_tasks.callbacks import EMA, Lookahead, SafeCheckpoint
from tests.callbacks.user_module import UserModule, copy_of, dataset, fit, loader, val_loader
from tests.processes import Job, start_command
from tests.runtime.support import with_file_size_limit
from tests.support import quick_go, quiet_trainer, sample_rows, save_rows

pytestmark = pytest.mark.slow


def test_an_average_that_has_not_begun_is_not_validated():
    """https://github.com/Lightning-AI/pytorch-lightning/issues/21724"""
    module, watch, _ = fit(EMA(0.9, start_step=100), limit_train_batches=4)
    assert weights_differ(copy_of(UserModule()), watch.live[4])
    assert_identical(watch.validated[4], watch.live[4])
    assert_identical(copy_of(module), watch.live[4])


def test_a_checkpoint_written_around_validation_holds_the_live_weights():
    """https://github.com/mir-group/nequip/pull/590"""

    class SavesDuringValidation(Callback):
        def on_validation_epoch_end(self, trainer, module):
            trainer.save_checkpoint("during.ckpt")

    stock = ModelCheckpoint("stock", monitor="val/loss")
    callbacks = [stock, SafeCheckpoint("ours"), SavesDuringValidation(), EMA(0.9)]
    _, watch, _ = fit(*callbacks, val_check_interval=3, enable_checkpointing=True)
    for path in (stock.best_model_path, "ours/best.ckpt", "during.ckpt"):
        saved = torch.load(path, weights_only=True)
        assert_identical(dict(saved["state_dict"]), watch.live[saved["global_step"]])
        assert weights_differ(saved["state_dict"], watch.validated[saved["global_step"]])


def test_lookahead_on_an_unchanged_module_with_a_scheduler_resumes_within_its_cycle():
    """https://github.com/kozistr/pytorch_optimizer/issues/200, https://github.com/jettify/pytorch-optimizer/issues/349"""

    def run(folder, steps):
        checkpoint = SafeCheckpoint(folder)
        settings = {"max_steps": steps, "enable_checkpointing": True, "ckpt_path": checkpoint.resume_path()}
        return copy_of(fit(Lookahead(k=5), checkpoint, module=UserModule(scheduler=True), **settings)[0])

    within_cycle = run("resumed", 3)
    assert_identical(run("resumed", 9), expected := run("unbroken", 9))
    assert weights_differ(within_cycle, expected)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resume_within_an_epoch_sees_the_remaining_batches(workers):
    """https://github.com/Lightning-AI/pytorch-lightning/issues/19764, and 18780"""

    class Sees(UserModule):
        def training_step(self, batch, batch_idx):
            seen.append(batch[0])
            return super().training_step(batch, batch_idx)

    def batches():
        return ResumableLoader.from_dataset(dataset(16), 4, num_workers=workers)

    seen = []
    for steps in (2, 4):
        checkpoint = SafeCheckpoint("run")
        trainer = quiet_trainer(max_steps=steps, callbacks=[checkpoint], enable_checkpointing=True)
        trainer.fit(Sees(), batches(), val_loader(), ckpt_path=checkpoint.resume_path())
    assert_identical(seen, [batch[0] for batch in batches()])


def fail_to_save(trainer_saves):
    # Lightning would stage the file here. Ours must not need this folder at all, on whatever file system it is.
    tempfile.tempdir = "/dev/shm/no-such-folder"
    checkpoint = SafeCheckpoint("run", monitor=None)
    others = [ModelCheckpoint("run", "last", enable_version_counter=False)] if trainer_saves else []
    trainer = quiet_trainer(max_epochs=2, callbacks=[checkpoint, *others], enable_checkpointing=True)
    with pytest.raises(RunFailed, match=r"last\.ckpt: cannot be written"):
        trainer.fit(UserModule(), loader(), val_loader(), ckpt_path="run/last.ckpt")


@pytest.mark.parametrize("by_model_checkpoint", [False, True])
def test_a_write_that_fails_half_way_is_an_error_and_the_old_file_loads(by_model_checkpoint):
    """https://github.com/Lightning-AI/pytorch-lightning/issues/19970, and 21800"""
    fit(SafeCheckpoint("run"), enable_checkpointing=True)
    Job(with_file_size_limit, Path("run/last.ckpt").stat().st_size // 2, fail_to_save, by_model_checkpoint).finish()
    assert torch.load("run/last.ckpt", weights_only=True)["global_step"] == 10


def test_uneven_data_on_two_ranks(command):
    """https://github.com/Lightning-AI/pytorch-lightning/issues/20404"""
    for name, count in (("train/a", 23), ("train/b", 4), ("val/a", 5)):
        save_rows(f"rows/{name}.npz", {key: array[:count] for key, array in sample_rows().items()})
    # At the last validation batch, rank 1 has no row.
    options = quick_go("--data.path=rows", "--data.batch_size=2", "--name=a", steps=12)
    start_command("fit", *options, ranks=2).finish()
    start_command("validate", "--from=runs/a/checkpoints/last.ckpt", ranks=2).finish()
    command("validate", "--from=runs/a/checkpoints/last.ckpt")
    *_, during_fit, on_two, on_one = metric_lines("runs/a")
    assert on_one["val/nsamp"] == 5
    for key in (key for key in on_one if key.startswith("val/")):
        assert [during_fit[key], on_two[key]] == pytest.approx([on_one[key]] * 2, rel=1e-6), key


def test_a_new_rate_on_resume_takes_effect_and_is_reported(command):
    """https://github.com/Lightning-AI/pytorch-lightning/pull/21455"""
    command("fit", *quick_go("--name=a", "--staged_lr.scale=8", steps=6, preset="go-sgd.yaml"))
    outcome = command(
        "fit", *quick_go("--name=a", "--staged_lr.scale=2", "--model.value_loss_scale=1", steps=7, preset="go-sgd.yaml")
    )
    assert "Changed: staged_lr.scale was 8.0 and is now 2.0" in outcome.out
    saved = checkpoint_of("runs/a")
    assert saved["optimizer_states"][0]["param_groups"][0]["lr"] == pytest.approx(2 * 3e-5)
    assert saved["hyper_parameters"]["value_loss_scale"] == 1
