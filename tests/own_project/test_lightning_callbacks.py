"""Every callback that Lightning ships runs beside ours, does its own work, and resumes exactly."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch import callbacks as stock

import lightning_tasks as lt
from benchmarks.short_runs.results import assert_identical, checkpoint_of, metric_lines, weights_differ
from lightning_tasks.callbacks import EMA, Lookahead
from tests.own_project.support import Net, config, go_back

pytestmark = pytest.mark.slow


class Thaws(stock.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone, train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer)


class Writes(stock.BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, *_):
        torch.save(prediction, "written.pt")


class Bar(stock.ProgressBar):
    def on_train_batch_end(self, trainer, *_):
        print(f"batch of {self.total_train_batches}")


def logs(name):
    return lambda run, out: any(name in key for line in metric_lines(run) for key in line)


def prints(text):
    return lambda run, out: text in out


def changes_weights(run, out):
    lt.fit(settings(), name="without", callbacks=beside(None))
    return weights_differ(*(checkpoint_of(own)["state_dict"] for own in (run, "runs/without")))


def is_pruned(run, out):
    """Half, three times over, in the live weights and in the average."""
    weights = [
        lt.load(run / "checkpoints/last.ckpt", kind, into=Net()).backbone[0].weight for kind in ("live", "averaged")
    ]
    return torch.equal(weights[0] == 0, weights[1] == 0) and (weights[0] == 0).float().mean() > 0.8


def pruning(**more):
    return lambda: stock.ModelPruning(
        "l1_unstructured", parameter_names=["weight"], use_global_unstructured=False, **more
    )


# For each: how it is made, and how its work shows.
TABLE = [
    (Callback, prints("Finished")),
    (stock.Checkpoint, prints("Finished")),
    (lambda: stock.BackboneFinetuning(1), changes_weights),
    (Thaws, changes_weights),
    (
        Writes,
        lambda run, out: (
            lt.predict(settings(**{"name": "a", "trainer.callbacks": [Writes]})) and Path("written.pt").exists()
        ),
    ),
    (lambda: stock.BatchSizeFinder(init_val=2, max_trials=2), lambda run, out: metric_lines(run)[-1]["step"] == 24),
    (stock.DeviceStatsMonitor, logs("DeviceStatsMonitor")),
    (lambda: stock.EarlyStopping("val_loss", min_delta=9, patience=1), prints("Stopped early at step 8. Monitored")),
    (lambda: stock.EMAWeightAveraging(decay=0.5), changes_weights),
    (stock.WeightAveraging, changes_weights),
    (lambda: stock.GradientAccumulationScheduler({1: 2}), lambda run, out: metric_lines(run)[-1]["step"] == 8),
    (lambda: stock.LambdaCallback(on_train_end=lambda *_: print("my hook")), prints("my hook")),
    (lambda: stock.LearningRateFinder(1e-4, 0.1, 15, early_stop_threshold=None), prints("Learning rate set to")),
    (stock.LearningRateMonitor, logs("lr-SGD")),
    (lambda: stock.ModelCheckpoint(monitor="val_loss"), lambda run, out: any(run.glob("lightning/checkpoints/*.ckpt"))),
    (pruning(), is_pruned),
    (pruning(make_pruning_permanent=False, use_lottery_ticket_hypothesis=False), is_pruned),
    (pruning(prune_on_train_epoch_end=False), is_pruned),
    (lambda: stock.ModelSummary(max_depth=2), prints("backbone.1")),
    (lambda: stock.RichModelSummary(max_depth=2), prints("backbone.1")),
    (lambda: stock.OnExceptionCheckpoint("."), prints("Finished")),
    (Bar, prints("batch of 4")),
    (stock.RichProgressBar, prints("Epoch 2")),
    (stock.TQDMProgressBar, prints("Epoch 2")),
    (lambda: stock.SpikeDetection(window=3, rtol=9), prints("Finished")),
    (lambda: stock.StochasticWeightAveraging(0.01, swa_epoch_start=1, annealing_epochs=3), changes_weights),
    (lambda: stock.ThroughputMonitor(lambda batch: len(batch[0])), logs("samples")),
    (lambda: stock.Timer("00:01:00:00"), prints("Finished")),
]


def settings(**more):
    return config(**{"checkpoint.longterm_every_n_steps": 1, "trainer.log_every_n_steps": 2} | more)


def beside(callback):
    ours = [Lookahead(k=3, validate=False), EMA(0.5, validate=not isinstance(callback, stock.WeightAveraging))]
    return ours + [callback] * (callback is not None)


def results(run):
    checkpoint = checkpoint_of(run)
    kept = {key: checkpoint[key] for key in ("global_step", "state_dict", "optimizer_states")}
    return kept | {name: checkpoint["callbacks"][name] for name in ("EMA", "Lookahead")}


def test_the_table_has_them_all():
    made = [type(make()) for make, _ in TABLE]
    assert {cls.__base__.__name__ if cls.__module__ == __name__ else cls.__name__ for cls in made} == {*stock.__all__}


@pytest.mark.parametrize(("make", "has_worked"), TABLE, ids=[type(make()).__name__ for make, _ in TABLE])
def test_it_works_beside_ours_and_across_a_resume(make, has_worked, capsys):
    own = settings(**{"data.batch_size": 4} if isinstance(make(), stock.LearningRateFinder) else {})  # for enough steps
    run = lt.fit(own, name="a", callbacks=beside(make())).path
    assert has_worked(run, capsys.readouterr().out)
    steps = [int(path.stem[-9:]) for path in sorted(run.glob("checkpoints/longterm-*"))]
    # Within an epoch and at the end of one, once the callback has acted; and just before the end.
    for step in {steps[len(steps) // 2 - 1], steps[len(steps) // 3 - 1], steps[len(steps) * 2 // 3 - 1], steps[-2]}:
        go_back(run, step, f"runs/from-{step}")
        resumed = lt.fit(own, name=f"from-{step}", callbacks=beside(make())).path
        assert "not exact" not in capsys.readouterr().out
        assert_identical(results(resumed), results(run), f"from step {step}")


@pytest.mark.parametrize("rival", [stock.WeightAveraging, stock.EMAWeightAveraging])
def test_two_averages_cannot_both_be_validated(rival):
    with pytest.raises(lt.InputError, match=f"EMA and {rival.__name__} would both swap"):
        lt.fit(config(), callbacks=[EMA(0.5), rival()])
