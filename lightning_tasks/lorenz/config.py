"""The settings of the Lorenz tasks, and of ``forecast`` and ``assimilate``."""

from pathlib import Path
from typing import Any, Literal

from lightning_tasks.core import checks
from lightning_tasks.core.config import (
    COMMON,
    FIXED,
    MODULE,
    NEUTRAL,
    PREDICT_SHORTCUT,
    STAGED,
    TRAINING,
    Config,
    GradientTaskConfig,
    Module,
    Weights,
    setting,
)
from lightning_tasks.core.errors import SettingError
from lightning_tasks.lorenz.report import SPREAD

NetworkName = Literal["multiscale", "general", "unet", "bilinear"]
_VARIATIONAL = ("lbfgs", "line-search")
_ITERATIVE = (*_VARIATIONAL, "hybrid", "ienks")
LOCAL_METHODS = ("letkf", "esmda", "hybrid")
_METHODS_THAT_TAKE = {
    "window": _ITERATIVE,
    "iterations": _ITERATIVE,
    "tolerance": _ITERATIVE,
    "update_every": _VARIATIONAL,
    "noise_free": _VARIATIONAL,
    "members": ("etkf", "letkf", "ienks", "esmda", "hybrid"),
    "radius": LOCAL_METHODS,
    "radius_km": LOCAL_METHODS,
}


class LorenzConfig(GradientTaskConfig):
    """A surrogate's network, and how it is trained on rollouts."""

    report_charts = (SPREAD,)
    run_entries = ("forecast", "analysis")

    name: NetworkName | None = setting("multiscale", COMMON, FIXED)
    """The network. multiscale and general fit any grid: the first sees all of it, and the second a point's neighbours.
    unet is the original's, and bilinear has the form of Lorenz-96's equations."""
    network_args: dict[str, Any] | None = setting(None, COMMON, FIXED)
    """The network's size, as in {width: 32}. For general they are width, layers, reach and substeps, for multiscale
    also modes, for unet passes and dropout, and for bilinear substeps, interval, products and reach."""
    network: Module | None = setting(None, FIXED, MODULE)
    """A module in place of ``name``. It turns (N, sites) into (N, sites), or (N, channels, y, x) into (N, variables,
    y, x)."""
    init_from: Path | None = setting(None, COMMON, FIXED)
    """A checkpoint, the original's .pth file or a state dict to start from."""
    init_weights: Weights = setting("auto", FIXED)
    """Which weights to take from ``init_from``: live, averaged, or auto for those that its run validated."""
    init_optimizer: bool = setting(False, FIXED, TRAINING)
    """Also take over the optimiser's state from ``init_from``."""
    init_schedule: bool = setting(False, FIXED, TRAINING)
    """Also resume the original's StepLR schedule from ``init_from``, in place of any other learning rate."""
    lr: float = setting(1e-3, COMMON, TRAINING, above=0)
    """The learning rate. Given on top of a config with stages, it becomes their highest learning rate."""
    clamp: float | None = setting(0.5, STAGED, TRAINING, above=0)
    """In training, pull a batch back towards the truth after each lead whose error reaches this. Null turns it off."""
    gradient_clip: float | None = setting(1.0, STAGED, TRAINING, above=0)
    """The largest norm of a step's gradient. Null turns clipping off."""
    batch_statistics: bool | None = setting(None, STAGED, TRAINING)
    """Train batch norm on each batch's statistics, and not on frozen ones. It is on unless ``init_from`` is given."""
    dropout: bool | None = setting(None, STAGED, TRAINING)
    """Train with dropout. By default it is on only in a module given as ``network``."""
    mean: list[float] | None = setting(None, FIXED)
    """What is subtracted from the data, as a list of one number or one per site. ``data.standardize`` sets it."""
    std: list[float] | None = setting(None, FIXED, above=0)
    """What the data is divided by, as a list of one number or one per site. ``data.standardize`` sets it."""
    sites: int | None = setting(None, FIXED, at_least=1)
    """The number of sites that an export takes. It is needed only for weights whose file does not record it."""
    schedule: dict[str, float] | None = setting(None, FIXED)
    """A StepLR schedule as its lr, gamma, every and done, which replaces any other learning rate."""
    noise: float = setting(1.0, COMMON, STAGED, TRAINING, at_least=0)
    """The noise added between leads in training, relative to their RMSE. The network then learns to damp ripples,
    which would otherwise grow in a long forecast."""
    stochastic: bool = setting(False, FIXED)
    """Give the surrogate a random model error, with which it forecasts ensembles. ``loss: crps`` trains it."""
    loss: Literal["mse", "crps"] = setting("mse", STAGED)
    """mse trains the network. crps holds it still, and trains its model error by the fair CRPS of two members."""
    members: int | None = setting(None, NEUTRAL, PREDICT_SHORTCUT, at_least=2, at_most=1000)
    """Have ``predict`` write an ensemble of this size from each state, or one from a file of members at one time."""

    def check(self) -> None:
        super().check()
        if self.schedule is not None:
            checks.step_schedule("schedule", self.schedule)
        if self.loss == "crps" and not self.stochastic:
            raise SettingError(
                "loss",
                "crps trains the model error, and there is none. Give model.stochastic true, or leave its stage out.",
            )
        if len({1, len(self.mean or [0]), len(self.std or [1])}) > 2:
            raise SettingError("std", "has another length than mean. Give one value, or one for each site.")


class ObservedLorenzConfig(LorenzConfig):
    """A surrogate's network, and how it is trained on the analyses of observations."""

    name: NetworkName | None = setting("general", COMMON, FIXED)
    """The network. general sees a point's neighbours, and has the few weights that noisy observations can fix. The
    others are multiscale, unet and bilinear."""


class _JobConfig(Config):
    weights: Weights = setting("auto")
    """Which of a run's weights to use: live, averaged, or auto for those that the run validated."""
    device: str = setting("auto")
    """Where the model runs: cpu, cuda, cuda:N or mps. auto takes the best, unless the job is too small to gain."""


class ForecastConfig(_JobConfig):
    """How long and how many the forecasts of ``lorenz forecast`` are."""

    leads: int = setting(200, at_least=1, at_most=1_000_000)
    """The length of each forecast, in snapshots."""
    members: int = setting(1000, at_least=1, at_most=1_000_000)
    """The number of forecasts."""
    ensemble_size: int | None = setting(None, at_least=1, at_most=1000)
    """The members of each ensemble that is scored, and 1 for none. The default is 10 if the surrogate has noise."""
    climate_steps: int = setting(30_000, at_least=1, at_most=1_000_000)
    """The number of snapshots over which the climate and the Lyapunov exponents are taken."""


class AssimilationConfig(_JobConfig):
    """What ``lorenz assimilate`` assimilates, and by which method."""

    observations: Path | None = setting(None)
    """NetCDF, or a table of time, site, value and error. The first guess is the training data's climate, unless the
    problem gives a background, b_inverse or ensemble."""
    method: Literal["lbfgs", "line-search", "hybrid", "etkf", "letkf", "ienks", "esmda"] | None = setting(None)
    """lbfgs and line-search are 4D-Var. etkf, letkf, ienks and esmda are ensemble methods, which give error bars, and
    hybrid is both. For observations and for a twin experiment on your own data the default is letkf, or esmda if they
    are sparse. Otherwise it is lbfgs."""
    cycles: int | None = setting(None, at_least=1)
    """Assimilate N observation times, window after window. The default is all of them, or 1,000 in a twin experiment.
    Without it, 4D-Var solves a problem or the original's twin experiment as one window."""
    window: int | None = setting(None, at_least=1)
    """The number of observation intervals that a cycle of 4D-Var or ienks spans. The default is 4."""
    members: int | None = setting(None, at_least=2, at_most=1000)
    """The size of the ensemble. The default is 24."""
    radius: float | None = setting(None, above=0)
    """The half-width of the localisation, in grid points. The default grows with the size of the ensemble."""
    radius_km: float | None = setting(None, above=0)
    """That half-width in kilometres, for data with latitudes and longitudes."""
    obs_every: int | None = setting(None, at_least=1, at_most=1000)
    """The snapshots between a cycled twin experiment's observations. The default is 0.2 time units, or 1 in a file."""
    obs_sigma: float | None = setting(None, above=0)
    """The error of observations whose file gives none. In a twin experiment the default is 1, or on your own data a
    quarter of each variable's standard deviation."""
    obs_fraction: float | None = setting(None, above=0, at_most=1)
    """The fraction of the sites that a cycled twin experiment observes, drawn anew each time. The default is 1."""
    iterations: int | None = setting(None, at_least=1)
    """The most iterations for each window. The default is 1,000."""
    tolerance: float | None = setting(None, at_least=0)
    """Stop when an iteration changes the cost by less than this. The default is 1e-7, or 1e-3 in cycles, or 1e-14
    without noise. For ienks it is the change of the state, in standard deviations, with a default of 0.1."""
    update_every: int | None = setting(None, at_least=1)
    """After every N iterations, move the surrogate towards the equations by one SGD step."""
    update_lr: float | None = setting(None, above=0)
    """The learning rate of those SGD steps. The default is 1e-4, halved until a step lowers the loss."""
    noise_free: bool = setting(False)
    """Run the twin experiment with exact observations of all sites, and without a background term."""
    seed: int | None = setting(None, at_least=0, at_most=2**32 - 1)
    """The seed of a twin experiment's background or noise, and of the members. The default is 100."""

    def check(self) -> None:
        if self.radius is not None and self.radius_km is not None:
            raise SettingError("radius_km", "radius gives the localisation too. Give one of them.")
        if self.update_lr is not None and self.update_every is None:
            raise SettingError("update_lr", "is the learning rate of the updates. Give update_every too, or omit it.")

    def refuse_unused(self, method: str, is_twin: bool, is_cycled: bool) -> None:
        """Raise for a setting that has no effect on the job, once its method and its kind are known."""
        for key, methods in _METHODS_THAT_TAKE.items():
            if getattr(self, key) is not type(self).model_fields[key].default and method not in methods:
                raise SettingError(
                    key, f"is for the methods {', '.join(methods)}. Choose one of them, or leave it out."
                )
        if self.noise_free and (self.cycles or not is_twin):
            raise SettingError("noise_free", "is a twin experiment over one window. Give it no problem and no cycles.")
        if self.seed is not None and not is_twin and method in _VARIATIONAL:
            raise SettingError("seed", f"nothing is drawn when {method} solves a given problem. Leave it out.")
        if self.window and not is_cycled:
            raise SettingError("window", "is the length of a cycle. Give --cycles too, or leave it out.")
        for key in ("obs_every", "obs_fraction") if self.observations else ("obs_every", "obs_sigma", "obs_fraction"):
            if getattr(self, key) is not None and not (is_twin and is_cycled):
                raise SettingError(key, "is only for a twin experiment with cycles. Leave it out.")
