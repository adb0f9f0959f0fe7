"""The commands ``lorenz forecast`` and ``lorenz assimilate``."""

from lightning_tasks.core.errors import InputError
from lightning_tasks.lorenz.config import AssimilationConfig, ForecastConfig
from lightning_tasks.settings.flags import Flags, naming_flags, path

_SOURCE = "A run folder, a checkpoint or the original's .pth file."
_SETTINGS = "Settings such as --data.spinup 2000 or --data.forcing 10 go on top of the run's."


def forecast(args: list[str]) -> None:
    flags = Flags("lorenz forecast", "Run a surrogate freely, and compare it with the truth.", _SETTINGS)
    flags.flags_for_weights(_SOURCE, has_averages=False)
    flags.flag("out", path, "The folder for the results and figures. The default is forecast, in the run's folder.")
    flags.declare(ForecastConfig)
    given = flags.read(args, overrides := list[tuple[str, str]]())
    config = flags.config(ForecastConfig, given)

    from lightning_tasks.lorenz.api import forecasting, source

    out = given.out or source.InRun("forecast")
    with naming_flags():
        forecasting.forecast(given.source, out, **dict(config), overrides=dict(overrides))


def assimilate(args: list[str]) -> None:
    flags = Flags("lorenz assimilate", "Combine observations with a surrogate, or with the equations.", _SETTINGS)
    flags.flags_for_weights(_SOURCE, has_averages=False)
    flags.flag("physical", bool, "Use the equations themselves in place of a surrogate.")
    flags.flag("problem", path, "An .npz file with sites, obs, obs_sigma, b_inverse and background.")
    flags.flag("out", path, "The folder for analysis.npz and a figure. The default is analysis, in the run's folder.")
    flags.declare(AssimilationConfig)
    given = flags.read(args, overrides := list[tuple[str, str]]())
    config = flags.config(AssimilationConfig, given)
    if given.physical == (given.source is not None):
        raise InputError("lorenz assimilate: give either --from RUN or --physical.")

    from lightning_tasks.lorenz.api import assimilation, source

    out = given.out or source.InRun("analysis")
    with naming_flags():
        assimilation.assimilate(given.source, given.problem, out, **dict(config), overrides=dict(overrides))


SUBCOMMANDS = {
    "forecast": (forecast, "score a surrogate's forecasts, its climate and its Lyapunov exponents"),
    "assimilate": (assimilate, "recover states from observations, by an ensemble or by 4D-Var"),
}
