"""The checks that every callback must pass, on a module that is not ours. A new callback is found by its base class."""

import itertools
import pkgutil
from importlib import import_module
from pathlib import Path

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from benchmarks.short_runs.results import assert_identical, training_state, weights_differ
from lightning_tasks import InputError, callbacks
from lightning_tasks.callbacks import EMA, SafeCheckpoint, StagedLR, SWASnapshots
from lightning_tasks.callbacks.coordinator import CooperatingCallback, Coordinator
from lightning_tasks.runtime.counters import Counters
from tests.callbacks.user_module import (
    EPOCHS,
    SETTINGS,
    SameDropout,
    UserModule,
    loader,
    make_callbacks,
    plain_loop,
    val_loader,
)
from tests.processes import Job
from tests.support import quiet_trainer


def concrete_subclasses(base):
    for cls in base.__subclasses__():
        if cls.__module__.startswith("lightning_tasks."):
            yield from [cls] if hasattr(cls, "order") else []
            yield from concrete_subclasses(cls)


for found in pkgutil.iter_modules(callbacks.__path__):
    import_module(f"{callbacks.__name__}.{found.name}")
CLASSES = sorted(concrete_subclasses(CooperatingCallback), key=lambda cls: cls.order)
COMBINATIONS = [*([cls] for cls in CLASSES), CLASSES]
each_combination = pytest.mark.parametrize("classes", COMBINATIONS, ids=[*(c.__name__ for c in CLASSES), "all"])
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*lr_scheduler.step", "ignore:You defined a `validation_step`"),
]


def scaler():
    """Its scale is so large that the first steps overflow and are skipped."""
    return torch.amp.GradScaler("cpu", init_scale=2.0**18)


def trainer_for(members, accumulate=1, fp16=False, ranks=1, **settings):
    settings |= {"plugins": [MixedPrecision("16-mixed", "cpu", scaler())]} if fp16 else {}
    settings |= {"devices": ranks, "strategy": "ddp"} if ranks > 1 else {}
    return quiet_trainer(**{"max_epochs": EPOCHS} | settings, callbacks=members, accumulate_grad_batches=accumulate)


def train(classes, scheduler=False, **settings):
    module, members = UserModule(scheduler), make_callbacks(classes)
    trainer_for([*members, SameDropout()], **settings).fit(module, loader())
    averages = {type(m): m.averaged_state_dict(module) for m in members if isinstance(m, SWASnapshots | EMA)}
    return module.state_dict(), averages


def assert_equals_plain_loop(classes, scheduler=False, accumulate=1, fp16=False, ranks=1):
    actual = train(classes, scheduler, accumulate=accumulate, fp16=fp16, ranks=ranks)
    expected = plain_loop(classes, scheduler, accumulate, scaler() if fp16 else None)
    # The loop orders its arithmetic differently. Under fp16 a last bit can tip a rounding to half precision.
    tolerance = 1e-3 if fp16 else 1e-5
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
    # So the comparison can fail: without the callbacks the loop ends somewhere else.
    untouched = plain_loop([], scheduler, accumulate, scaler() if fp16 else None)[0]
    for result in expected[1].values() or [expected[0]]:
        assert max(float((result[name] - untouched[name]).abs().max()) for name in untouched) > 2 * tolerance


def assert_resumes_from_every_safe_point(classes, folder, scheduler=False, **settings):
    def fit(name, start=None):
        checkpoint = SafeCheckpoint(Path(folder, name), longterm_every_n_steps=None if start else 1, monitor=None)
        trainer = trainer_for([*make_callbacks(classes), checkpoint], enable_checkpointing=True, **settings)
        trainer.fit(UserModule(scheduler), loader(), val_loader(), ckpt_path=start, weights_only=True)
        return training_state(torch.load(checkpoint.store.last, weights_only=True))

    expected = fit("unbroken")
    starts = sorted(Path(folder, "unbroken").glob("longterm-*"))
    assert len(starts) == expected["global_step"] > 3
    assert weights_differ(torch.load(starts[0], weights_only=True)["state_dict"], expected["state_dict"])
    for start in starts[:-1]:
        assert_identical(fit(start.stem, start), expected, start.stem)


def test_every_callback_has_settings_for_the_battery_and_is_public():
    assert set(CLASSES) == set(SETTINGS)
    assert all(getattr(callbacks, cls.__name__) is cls for cls in CLASSES)


@each_combination
@pytest.mark.parametrize("settings", [{}, {"accumulate": 3}, {"fp16": True}], ids=["plain", "accumulation", "fp16"])
def test_equals_a_plain_loop(classes, settings):
    assert_equals_plain_loop(classes, **settings)


@each_combination
def test_works_beside_a_scheduler_or_refuses_it(classes):
    if StagedLR in classes:
        with pytest.raises(InputError, match="also returns a scheduler"):
            train(classes, scheduler=True)
    if others := [cls for cls in classes if cls is not StagedLR]:
        assert_equals_plain_loop(others, scheduler=True)


def test_the_order_of_the_list_does_not_matter():
    members, trainer = make_callbacks(CLASSES), quiet_trainer()
    for order in itertools.permutations(members):
        trainer.callbacks = list(order)
        for member in order:
            member.setup(trainer, None, "fit")
        assert Coordinator.of(trainer).members == members
        assert [type(callback) for callback in trainer.callbacks[:2]] == [Counters, Coordinator]
    expected = train(CLASSES, accumulate=2)
    # Each stands in each place, and on each side of every other.
    for order in [CLASSES[::-1], *(CLASSES[first:] + CLASSES[:first] for first in range(1, len(CLASSES)))]:
        assert_identical(train(order, accumulate=2), expected)


@each_combination
def test_resumes_exactly(classes):
    assert_resumes_from_every_safe_point(classes, "run", accumulate=2)


@pytest.mark.parametrize(
    "settings",
    [
        {"fp16": True},
        {"max_epochs": -1, "max_steps": 13},
        {"max_epochs": -1, "max_steps": 20, "limit_val_batches": 0},
        {"val_check_interval": 3, "accumulate": 2},
        {"val_check_interval": 4, "check_val_every_n_epoch": None},
        {"limit_train_batches": 3, "max_epochs": 3, "num_sanity_val_steps": 1},
        {"limit_train_batches": 1, "max_epochs": 5, "check_val_every_n_epoch": 2},
        {"reload_dataloaders_every_n_epochs": 1, "accumulate": 3},
    ],
    ids=str,
)
def test_all_resume_exactly_under(settings):
    assert_resumes_from_every_safe_point(CLASSES, "run", **settings)


def test_all_resume_exactly_beside_a_scheduler():
    assert_resumes_from_every_safe_point([cls for cls in CLASSES if cls is not StagedLR], "run", scheduler=True)


def on_several_ranks(ranks, combinations):
    for index, classes in enumerate(combinations):
        assert_equals_plain_loop(classes, ranks=ranks)
        assert_resumes_from_every_safe_point(classes, f"run-{index}", ranks=ranks, val_check_interval=2)
    assert_equals_plain_loop(CLASSES, ranks=ranks, accumulate=2)


@pytest.mark.parametrize(("ranks", "combinations"), [(2, COMBINATIONS), (3, [CLASSES])], ids=["two", "three"])
def test_on_several_ranks(ranks, combinations):
    Job(on_several_ranks, ranks, combinations, ranks=ranks).finish()
