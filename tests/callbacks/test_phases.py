import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Callback

from lightning_tasks import InputError
from lightning_tasks.callbacks import StagedLR
from lightning_tasks.callbacks.adaptive_weight_decay import steering_factor
from lightning_tasks.callbacks.phases import Piecewise
from tests.callbacks.user_module import UserModule, loader, val_loader
from tests.support import quiet_trainer

rates = st.floats(1e-6, 10)


@pytest.mark.parametrize(
    ("phase", "expected"),
    [
        ({"lr": [1, 9]}, [1, 3, 5, 9, 9]),
        ({"lr": [8, 0], "mode": "cos"}, [8, 4 + 8**0.5, 4, 0, 0]),
        ({"lr": [1, 81], "mode": "poly"}, [1, 3, 9, 81, 81]),
        ({"lr": 8, "mode": "step", "gamma": 0.5, "every": 2}, [8, 4, 2, 1, 1]),
        ({"lr": 3}, [3] * 5),
    ],
)
def test_modes(phase, expected):
    schedule = Piecewise("phases", [{"end": 8} | phase], "lr")
    assert [schedule.at(position) for position in (0, 2, 4, 8, 100)] == pytest.approx(expected)


@given(
    st.lists(
        st.tuples(st.integers(1, 50), rates, rates, st.sampled_from(["linear", "cos", "poly"])), min_size=1, max_size=5
    ),
    st.floats(0, 0.99),
)
def test_each_phase_starts_at_its_first_value_and_stays_between_its_ends(parts, share):
    phases, start = [], 0
    for length, first, last, mode in parts:
        phases.append({"start": start, "end": start + length, "lr": [first, last], "mode": mode})
        start += length
    schedule = Piecewise("phases", phases, "lr")
    for phase in phases:
        assert schedule.at(phase["start"]) == pytest.approx(phase["lr"][0])
        value = schedule.at(phase["start"] + share * (phase["end"] - phase["start"]))
        assert min(phase["lr"]) * (1 - 1e-9) <= value <= max(phase["lr"]) * (1 + 1e-9)


@given(st.floats(1e-3, 1e3))
def test_steering_is_bounded_and_symmetric(ratio):
    assert 0.25 <= steering_factor(ratio) <= 4
    assert steering_factor(ratio) * steering_factor(1 / ratio) == pytest.approx(1)
    assert steering_factor(ratio * 1.1) >= steering_factor(ratio)


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ([{"end": 2, "lr": 1}, {"start": 3, "lr": 1}], r"phases\[1\].start: 3 leaves a gap"),
        ([{"end": 2, "lr": 1}, {"start": 1, "lr": 1}], "overlaps"),
        ([{"lr": 1}, {"lr": 2}], "never ends"),
        ([{"lr": [1, 2]}], "open-ended"),
        ([{"end": 2, "lr": [1, 0], "mode": "poly"}], "cannot reach 0"),
        ([{"end": 2, "lr": 1, "mode": "cosine"}], "Did you mean cos"),
        ([{"end": 2, "lr": float("nan")}], "finite"),
        ([{"ned": 2, "lr": 1}], "Did you mean end"),
    ],
)
def test_bad_phases(phases, message):
    with pytest.raises(InputError, match=message):
        StagedLR(phases)


@pytest.mark.parametrize(("unit", "length"), [("epoch", 2), ("step", 20), ("sample", 80)])
def test_the_rate_is_set_at_every_batch_in_any_unit_and_groups_keep_their_ratio(unit, length):
    class Rates(Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            seen.extend(group["lr"] for group in optimizer.param_groups)

    seen, schedule = [], StagedLR([{"end": length, "lr": [0, 0.02]}], unit)
    quiet_trainer(max_epochs=2, callbacks=[schedule, Rates()]).fit(UserModule(), loader(), val_loader())
    assert seen == pytest.approx([0.001 * step * ratio for step in range(20) for ratio in (1, 0.5)])
