"""Our callbacks, and a resume, on modules as people write them."""

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning, EarlyStopping, ModelCheckpoint, ModelPruning
from torch import nn
from torch.ao import quantization
from torch.optim import lr_scheduler
from torchmetrics import MaxMetric, MeanSquaredError

import lightning_tasks as lt
from benchmarks.short_runs.results import assert_identical, checkpoint_of
from lightning_tasks.callbacks import EMA, AdaptiveWeightDecay, Lookahead, SafeCheckpoint, StagedLR, SWASnapshots
from lightning_tasks.runtime import ranks
from tests.callbacks.user_module import Watch, copy_of
from tests.own_project.support import Data, Net, assert_resumes, config, fit_plainly
from tests.processes import Job

pytestmark = pytest.mark.slow
AVERAGES = {
    "ema": lambda: EMA(0.5),
    "ema of the parameters": lambda: EMA(0.5, average_buffers=False),
    "swa": lambda: SWASnapshots(8, validate=True, average_buffers=True),
}


def fit(module, *callbacks, **settings):
    return fit_plainly(module, Data().train_dataloader, callbacks, **settings)


class Alternating(Net):
    """As a GAN does, it gives each of its parts an optimiser."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                optimizer.step()

    def configure_optimizers(self):
        parts = ((self.backbone, 0.02), (self.head, 0.01))
        return [torch.optim.SGD(part.parameters(), lr, weight_decay=0.1) for part, lr in parts]


def test_an_average_keeps_to_the_parts_that_it_is_given():
    ema, watch = EMA(0.5, modules=["backbone"]), Watch()
    fit(Alternating, ema, watch, max_epochs=1)
    torch.manual_seed(3)
    expected = Alternating().backbone[0].weight.detach()
    for live in watch.live.values():  # once for each batch, whatever the number of optimisers
        expected = torch.lerp(expected, live["backbone.0.weight"], 0.5)
    assert len(watch.live) == 4 and torch.equal(watch.validated[8]["backbone.0.weight"], expected)
    assert torch.equal(watch.validated[8]["head.weight"], watch.live[8]["head.weight"])
    with pytest.raises(lt.InputError, match=r"ema.modules: .* Did you mean backbone"):
        lt.fit(config(**{"ema.decay": 0.5, "ema.modules": ["backbon"]}))


def test_the_other_callbacks_act_on_every_optimiser():
    fast, slow = Watch(), Watch()
    fit(Alternating, fast, max_epochs=1)
    fit(Alternating, Lookahead(k=1, alpha=0.25, scale_lr=True), slow, max_epochs=1)
    # Four times the step and a quarter of the way is the same step, for the optimiser that goes first.
    torch.testing.assert_close(slow.live[2]["backbone.0.weight"], fast.live[2]["backbone.0.weight"])
    assert not torch.allclose(slow.live[2]["head.weight"], fast.live[2]["head.weight"])

    module = fit(Alternating, StagedLR([{"lr": 0.04}]), AdaptiveWeightDecay(baselines={"1": 1e-9}))
    first, second = (optimizer.param_groups[0] for optimizer in module.trainer.optimizers)
    assert (first["lr"], second["lr"], second["weight_decay"]) == pytest.approx((0.04, 0.02, 0.4))

    def all_of_them():
        steering = AdaptiveWeightDecay(refresh_every_n_batches=1, average_over_batches=2)
        return [StagedLR(warmup=1), steering, Lookahead(k=3), EMA(0.5, modules=["head"]), SWASnapshots(16)]

    assert_resumes(Alternating, callbacks=all_of_them, max_epochs=2)


class Odd(Net):
    """Tied and frozen weights, persistent metrics, masks with infinities, and observers that take their size late."""

    def __init__(self):
        super().__init__()
        self.mix, self.tied, self.frozen = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 5).requires_grad_(False)
        self.tied.weight = self.mix.weight
        self.error, self.worst = MeanSquaredError(), MaxMetric()
        self.best = MaxMetric()
        self.error.persistent(True), self.worst.persistent(True)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(3))
        self.bias = nn.Parameter(self.mask.clone(), requires_grad=False)
        self.observer = quantization.PerChannelMinMaxObserver(ch_axis=1)
        self.range = quantization.MinMaxObserver()

    def on_train_start(self):
        self.best.reset()  # of the sanity check's values, as lightning-hydra-template does

    def forward(self, inputs):
        return super().forward(self.range(self.observer(self.frozen(self.tied(self.mix(inputs))))))

    def validation_step(self, batch, batch_idx):
        self.error.update(self(batch[0]), batch[1])
        self.best.update(self.error.compute())
        self.worst.update(self.error.compute())
        self.log_dict({"val_loss": self.error, "worst": self.worst.compute()})


@pytest.mark.parametrize("name", AVERAGES)
def test_an_average_takes_what_real_modules_hold(name):
    last = assert_resumes(Odd, callbacks=lambda: [AVERAGES[name](), Lookahead(k=2)], max_epochs=2, val_check_interval=2)
    live, averaged = last["state_dict"], lt.callbacks.load_averaged_weights("unbroken/last.ckpt")
    assert not torch.equal(averaged["mix.weight"], live["mix.weight"])
    assert torch.equal(averaged["mix.weight"], averaged["tied.weight"])
    for key in ("mask", "bias", "frozen.weight", "error.total", "worst.max_value"):
        assert torch.equal(averaged[key], live[key]), key
    assert averaged["observer.min_val"].shape == (5,) and averaged["range.min_val"].isfinite()


def test_lookahead_leaves_a_weight_where_it_was_frozen():
    class Freezes(Net):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.head.requires_grad_(False)
                frozen.update(copy_of(self.head))

    frozen = {}
    assert_identical(copy_of(fit(Freezes, Lookahead(k=3)).head), frozen)


def test_an_average_leaves_pruning_as_it_would_be_and_is_pruned_too():
    def pruning():
        return ModelPruning("l1_unstructured", amount=0.3, use_lottery_ticket_hypothesis=False)

    module = fit(Net, pruning(), ema := EMA(0.9))
    assert_identical(copy_of(module), copy_of(fit(Net, pruning())))
    live = module.backbone[0].weight.clone()
    ema.copy_to(module)
    assert torch.equal(module.backbone[0].weight == 0, live == 0) and not torch.equal(module.backbone[0].weight, live)


class Scheduled(Net):
    """What it sets between epochs is in no state dict, and what it caches must be made again."""

    def __init__(self):
        super().__init__()
        self.weight, self.has_table, self.batches = 1.0, False, 0

    def on_train_epoch_start(self):
        self.losses, self.backbone[3].p = [], 0.1 * self.current_epoch
        self.backbone[1].train(self.current_epoch != 1)

    def training_step(self, batch, batch_idx):
        if not self.has_table:
            self.table, self.has_table = torch.ones(()), True
        self.head.bias.requires_grad = self.head.bias.requires_grad and self.global_step != 5
        self.batches += 1
        self.losses.append(None)
        return self.weight * self.table * self.loss(batch) / self.batches

    def configure_optimizers(self):
        return [own := super().configure_optimizers()], [lr_scheduler.LambdaLR(own, lambda epoch: np.cos(epoch / 3))]

    def on_train_epoch_end(self):
        self.weight *= 0.5


def test_what_a_module_sets_between_epochs_outlasts_a_resume(capsys):
    assert_resumes(Scheduled, val_check_interval=2)
    assert "not exact: what the module had collected in self.losses was not saved" in capsys.readouterr().out


def with_plateau(interval, monitor, frequency=1):
    class Plateau(Net):
        def configure_optimizers(self):
            scheduler = lr_scheduler.ReduceLROnPlateau(
                optimizer := super().configure_optimizers(), patience=0, threshold=0.3
            )
            settings = {"scheduler": scheduler, "monitor": monitor, "interval": interval, "frequency": frequency}
            return {"optimizer": optimizer, "lr_scheduler": settings}

    return Plateau


@pytest.mark.parametrize("how", [("epoch", "train_loss"), ("epoch", "val_loss", 2), ("step", "train_loss")], ids=str)
def test_a_plateau_scheduler_misses_no_step(how, capsys):
    last = assert_resumes(with_plateau(*how), max_epochs=5, limit_train_batches=3, val_check_interval=2)
    assert last["optimizer_states"][0]["param_groups"][0]["lr"] < 0.05 and "not exact" not in capsys.readouterr().out


class OneCycle(Net):
    def configure_optimizers(self):
        optimizer, steps = super().configure_optimizers(), self.trainer.estimated_stepping_batches
        return [optimizer], [{"scheduler": lr_scheduler.OneCycleLR(optimizer, 0.1, steps), "interval": "step"}]


def test_one_cycle_resumes_but_is_not_prolonged():
    assert_resumes(OneCycle, max_epochs=2)
    before = checkpoint_of(lt.fit(config(model=OneCycle)).path)
    with pytest.raises(lt.InputError, match=r"OneCycleLR's cycle of 12 steps .*--fresh"):
        lt.fit(config(model=OneCycle, **{"trainer.max_epochs": 4}))
    run = lt.fit(config(model=OneCycle))
    assert run.status == "finished" and checkpoint_of(run.path)["global_step"] == before["global_step"]


@pytest.mark.parametrize("interval", [1.0, 2])
def test_under_a_plain_trainer_an_early_stop_stays_until_its_rule_changes(interval):
    def steps(patience):
        checkpoint, stopping = SafeCheckpoint("run"), EarlyStopping("val_loss", min_delta=9, patience=patience)
        settings = {"start": checkpoint.resume_path(), "max_epochs": 9, "val_check_interval": interval}
        return fit(Net, stopping, checkpoint, **settings).trainer.global_step

    between = 2 if interval == 2 else 4
    assert [steps(2), steps(2), steps(4)] == [3 * between, 3 * between, 5 * between]


def test_the_best_checkpoint_follows_a_model_checkpoint_where_there_is_no_loss():
    class Scores(Net):
        def validation_step(self, batch, batch_idx):
            self.log("score", [1.0, 3.0, 2.0][self.current_epoch])

    fit(Scores, ModelCheckpoint("theirs", monitor="score", mode="max"), checkpoint := SafeCheckpoint("run"))
    assert (checkpoint.best_score, checkpoint.best_step) == (3, 8)


def thaw_on_two_ranks():
    ddp = {"devices": 2, "strategy": "ddp", "max_epochs": 4}
    assert_resumes(callbacks=lambda: [BackboneFinetuning(1)], **ddp)
    assert_identical(*ranks.gather(fit(Net, BackboneFinetuning(1), SafeCheckpoint("c"), **ddp).backbone[0].weight.data))


def test_a_thawed_backbone_stays_thawed_and_in_step_on_two_ranks():
    Job(thaw_on_two_ranks, ranks=2).finish()
