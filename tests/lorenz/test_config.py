"""Settings that cannot work are refused by their config, under their key."""

import pytest

from lightning_tasks import LorenzConfig
from lightning_tasks.core.errors import SettingError
from lightning_tasks.datamodules import LorenzDataConfig, ObservedLorenzDataConfig
from lightning_tasks.lorenz import Ensemble
from lightning_tasks.lorenz.config import AssimilationConfig, ForecastConfig


@pytest.mark.parametrize(
    ("build", "settings", "key"),
    [
        (LorenzConfig, {"name": "u-net"}, "name"),
        (LorenzConfig, {"init_optimizer": True}, "init_optimizer"),
        (LorenzConfig, {"clamp": 0}, "clamp"),
        (LorenzConfig, {"mean": [0, 0], "std": [1, 1, 1]}, "std"),
        (LorenzDataConfig, {"system": "lorenz63", "sites": 8}, "sites"),
        (LorenzDataConfig, {"sites": 3}, "sites"),
        (LorenzDataConfig, {"system": "kuramoto_sivashinsky", "forcing": 5}, "forcing"),
        (LorenzDataConfig, {"members": 1e8}, "members"),
        (LorenzDataConfig, {"variables": "t"}, "variables"),
        (LorenzDataConfig, {"path": "a.npy", "state_shape": [1, 2, 3, 4]}, "state_shape"),
        (LorenzDataConfig, {"path": "a.npy", "time_axis": 0}, "time_axis"),
        (LorenzDataConfig, {"path": "a.nc", "dimensions": {"k": "time"}}, "dimensions"),
        (ObservedLorenzDataConfig, {"phases": True}, "phases"),
        (ObservedLorenzDataConfig, {"path": "o.csv", "time_column": True}, "time_column"),
        (Ensemble, {"time_step": 0}, "time_step"),
        (ForecastConfig, {"leads": 0}, "leads"),
        (AssimilationConfig, {"update_lr": 1e-4}, "update_lr"),
    ],
)
def test_a_bad_setting_is_refused(build, settings, key):
    with pytest.raises(SettingError) as refused:
        build(**settings)
    assert refused.value.key == key


@pytest.mark.parametrize(
    ("settings", "method", "is_twin", "is_cycled"),
    [
        ({"radius": 2}, "etkf", True, True),
        ({"window": 2}, "etkf", True, True),
        ({"tolerance": 0}, "letkf", True, True),
        ({"obs_every": 2}, "lbfgs", True, False),
        ({"obs_sigma": 2}, "letkf", False, True),
        ({"noise_free": True, "cycles": 3}, "lbfgs", True, True),
    ],
)
def test_a_setting_that_the_job_would_ignore_is_refused(settings, method, is_twin, is_cycled):
    with pytest.raises(SettingError) as refused:
        AssimilationConfig(**settings).refuse_unused(method, is_twin, is_cycled)
    assert refused.value.key == next(iter(settings))
