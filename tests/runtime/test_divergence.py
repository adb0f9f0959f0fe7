"""A run that diverges stops, and its next start is from weights that were sound."""

import math
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader

from benchmarks.short_runs.results import checkpoint_of, metric_lines
from lightning_tasks.callbacks import SafeCheckpoint
from lightning_tasks.core.errors import Diverged
from tests.support import quick_go, quiet_trainer


class Scripted(LightningModule):
    """Its weights stay finite, and its losses are the given ones."""

    loss_blowup_factor = 100

    def __init__(self, losses, val_loss=1.0):
        super().__init__()
        self.weight, self.losses, self.val_loss = torch.nn.Parameter(torch.zeros(())), losses, val_loss

    def training_step(self, batch):
        return 0 * self.weight + self.losses[self.global_step]

    def validation_step(self, batch):
        self.log("val/loss", self.val_loss)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(module, validates=False, **options):
    checkpoint = SafeCheckpoint("checkpoints", every_n_steps=2, keep_earlier=1)
    trainer = quiet_trainer(
        max_epochs=1, callbacks=[checkpoint], enable_checkpointing=True, limit_val_batches=int(validates), **options
    )
    loader = DataLoader(torch.zeros(len(module.losses)))
    trainer.fit(module, loader, loader, ckpt_path=checkpoint.resume_path())
    return trainer


@pytest.mark.parametrize("ruin", [1e4, math.nan])
def test_a_loss_that_stays_out_of_bounds_sends_the_run_back_to_before_it_rose(ruin):
    with pytest.raises(Diverged, match="will resume from step 4, where it was sound"):
        fit(Scripted([5, 4, 3, 2, 1, 1, 4, 9, *[ruin] * 12]))
    assert checkpoint_of(".")["global_step"] == 4 and list(Path("checkpoints/diverged-1").glob("*.ckpt"))
    assert fit(Scripted([1.0] * 20)).global_step == 20


@pytest.mark.parametrize(("resumed_loss", "kept_step"), [(1, 4), (1e4, 2)])
def test_the_checkpoint_that_was_resumed_stays_if_its_own_loss_was_sound(resumed_loss, kept_step):
    fit(Scripted([5, 4, 3, 2, *[1] * 12]), max_steps=4)
    with pytest.raises(Diverged, match=f"will resume from step {kept_step},"):
        fit(Scripted([5, 4, 3, 2, resumed_loss, *[math.nan] * 11]))


def test_a_spike_is_no_divergence():
    assert fit(Scripted([5, 4, *[1e4] * 9, 1, *[math.inf] * 9, 1])).global_step == 22


def test_a_validation_loss_that_is_not_finite_ends_the_run():
    with pytest.raises(Diverged, match="val/loss is not finite at step 4"):
        fit(Scripted([4, 3, 2, 1], math.nan), validates=True)


@pytest.mark.slow
def test_the_advice_to_lower_the_rate_works(command):
    options = quick_go("--name=a", "--checkpoint.every_n_steps=1", "--trainer.log_every_n_steps=2", steps=30)
    assert (
        "Lower the learning rate (--staged_lr.scale)" in command("fit", *options, "--staged_lr.scale=1e7", expect=1).err
    )
    command("fit", *options, "--staged_lr.scale=8")
    command("fit", *options, "--staged_lr.scale=8", "--name=never too high")
    losses = [metric_lines(f"runs/{name}")[-1]["val/loss"] for name in ("a", "never too high")]
    assert losses[0] == pytest.approx(losses[1], rel=0.1)
