"""The settings of ``LorenzDataModule`` and ``ObservedLorenzDataModule``."""

from pathlib import Path
from typing import Literal

from lightning_tasks.core.config import (
    BATCH,
    COMMON,
    FIXED,
    NEUTRAL,
    OF_PATH,
    SEVERAL,
    STAGED,
    TRAINING,
    VALIDATION,
    FoldedDataConfig,
    setting,
)
from lightning_tasks.core.errors import SettingError

MAX_VALUES = 250_000_000
MAX_SEED = 2**32 - 1
Dimensions = dict[str, Literal["member", "space", "variables"]] | Literal["by_place"] | None


class LorenzDataConfig(FoldedDataConfig):
    """Which trajectories are read or generated, and how they are cut into windows."""

    path: Path | None = setting(None, COMMON, VALIDATION, SEVERAL)
    """Your trajectories: NetCDF, Zarr or GRIB as a file, a folder, a pattern or a list; or .npy, .npz or a CSV table.
    An array is (members, time, sites) or (time, sites), and a table has a row for each time. By default an ensemble of
    ``system`` is generated."""
    val_path: Path | None = setting(None, COMMON, VALIDATION, SEVERAL)
    """The validation trajectories. The default is the array val in ``path``, or else ``val_fraction`` of it."""
    test_path: Path | None = setting(None, NEUTRAL, SEVERAL)
    """The trajectories that ``test`` scores. The default is the array test in ``path``, or new generated members."""
    batch_size: int = setting(250, COMMON, STAGED, TRAINING, BATCH, at_least=1)
    """The number of training windows in a batch, per device."""
    val_batch_size: int = setting(2000, NEUTRAL, BATCH, at_least=1)
    """The number of windows in an evaluation batch, per device."""
    rollout: int = setting(10, COMMON, STAGED, at_least=1, at_most=10_000)
    """The number of leads in a window, and in a prediction."""
    epoch_windows: int | None = setting(None, STAGED, TRAINING, at_least=1, at_most=100_000_000)
    """The number of training windows in an epoch, which are drawn anew for each. The default is all, once each."""
    val_fraction: float = setting(0.1, VALIDATION, at_least=0, at_most=0.9)
    """The fraction of a file that is held out: its last members, or if they are few, the end of each."""
    standardize: bool | Literal["per_site"] | None = setting(None, FIXED, TRAINING)
    """Scale each variable, or with per_site each site, to the training part's mean 0 and deviation 1. The model keeps
    the scaling, and takes and returns the data's units. By default files are scaled, generated data is scaled only for
    the general network, and loaded weights keep the scaling that they have."""
    time_column: bool | None = setting(None, OF_PATH)
    """Whether a table's first column is the time. By default this is detected from its name or its values."""
    shuffle: bool = setting(True, TRAINING)
    """Draw a new order of the windows for each epoch."""
    members: int = setting(100, at_least=1)
    """The number of generated training trajectories."""
    val_members: int = setting(100, VALIDATION, at_least=1)
    """The number of generated validation trajectories, and of test trajectories."""
    snapshots: int = setting(21, at_least=2)
    """The length of each generated trajectory."""
    sites: int = setting(40, at_least=3, at_most=100_000)
    """The number of sites on a generated system's ring."""
    forcing: float | None = setting(None)
    """The forcing F of Lorenz-96. The default is 8, or 10 for two_scale."""
    time_step: float = setting(0.01, above=0)
    """The time step with which a generated system is integrated."""
    snapshot_steps: int = setting(5, at_least=1, at_most=10_000)
    """The integration steps from one snapshot to the next, which is what one call of a network stands for."""
    spinup: int = setting(100, at_least=0, at_most=10_000_000)
    """The integration steps that a member takes before its first snapshot. More make the ensemble wider."""
    perturbation: float = setting(0.1, above=0)
    """The standard deviation of the noise that sets a member apart from the base state."""
    ensemble_seed: int = setting(0, at_least=0, at_most=MAX_SEED)
    """The seed of the base state and the members."""
    val_seed: int | None = setting(None, VALIDATION, at_least=0, at_most=MAX_SEED)
    """A separate seed for the validation members, so that they do not change with ``members``. By default they follow
    the training members in one random stream, as in the original."""
    seed: int | None = setting(None, TRAINING, at_least=0)
    """The seed of the windows' order. The default is that of ``seed_everything``."""
    num_workers: int = setting(0, NEUTRAL, TRAINING, at_least=0)
    """The number of processes that gather windows ahead. With 0 the data stays on the device, which is faster."""
    system: Literal["lorenz96", "lorenz63", "two_scale", "kuramoto_sivashinsky"] = setting("lorenz96", COMMON)
    """The system that is generated if there is no path. Of two_scale only the slow variables are served."""
    variables: list[str] | str | None = setting(None, COMMON, FIXED)
    """The variables of NetCDF, Zarr or GRIB that make up a state. The default is all but the forcings."""
    state_shape: list[int] | None = setting(None, FIXED, at_least=1)
    """The shape of a state in an array or a table: [variables], [variables, x] or [variables, y, x]. The default is a
    ring, or separate variables if a table's columns have names other than numbered ones such as x1 and x2."""
    periodic: bool | list[bool] | None = setting(None, FIXED)
    """Whether the grid's dimensions wrap round, for all or for each. By default those of an array or a table do, and
    in a NetCDF file a longitude that spans the globe does."""
    time_axis: int | None = setting(None, OF_PATH, at_least=-2, at_most=-1)
    """The time axis of an array or a table: -2 for (time, sites), or -1 for (sites, time). The default is -2, unless
    the values make that doubtful."""
    phases: bool = setting(True, FIXED)
    """If the data has dates, also serve the time of day, or for daily or slower data the time of year. A batch is then
    the windows and these (N,) fractions, which the general network takes."""
    dimensions: Dimensions = setting(None, FIXED)
    """What the dimensions of a NetCDF or Zarr file are, as in ``{k: member}``: member, space, or variables for levels.
    With by_place the last two are space. By default this is detected from their attributes and names."""

    forcings: list[str] | str | None = setting(None, FIXED)
    """The variables or a table's columns that are given in time and not forecast, such as CO2 or the wind over an
    ocean. ``predict`` takes their future from its file."""
    static: list[str] | str | None = setting(None, FIXED)
    """The fields without a time that the network takes, such as orography. The default is all, and [] is none."""
    sphere: bool = setting(True, FIXED)
    """Take a file's latitudes and longitudes as places on the Earth, for area weights, the poles and distances."""
    val_from: str | None = setting(None, VALIDATION, OF_PATH)
    """Validate on the snapshots from this date on, as in 2018 or 2019-03-25T12:00, in place of ``val_fraction``. For
    data without dates it is a number in the units of its time."""
    test_from: str | None = setting(None, VALIDATION, OF_PATH)
    """Keep the snapshots from this date on for ``test``."""

    @property
    def variable_names(self) -> list[str] | None:
        return _names_in(self.variables)

    @property
    def forcing_names(self) -> list[str]:
        return _names_in(self.forcings) or []

    @property
    def static_names(self) -> list[str] | None:
        return _names_in(self.static)

    def check(self) -> None:
        super().check()
        if both := [name for name in self.forcing_names if name in (self.variable_names or ())]:
            raise SettingError("forcings", f"{both[0]} is among the variables too. Name it in one of them.")
        if self.val_from is not None and (self.val_path or self.folds):
            raise SettingError("val_from", "val_path or folds gives the validation data too. Give one of them.")
        if self.path is None:
            self.refuse("generated data", "forcings", "static", "val_from", "test_from")
        if self.system == "lorenz63" and self.sites not in (3, 40):
            raise SettingError("sites", "lorenz63 has three variables, and no ring. Leave it out.")
        if self.system != "lorenz63" and self.sites < 4:
            raise SettingError("sites", f"got {self.sites}; give 4 or more.")
        if self.system in ("lorenz63", "kuramoto_sivashinsky") and self.forcing not in (None, 8):
            raise SettingError("forcing", f"{self.system} has no forcing. Leave it out.")
        if self.state_shape is not None and not 1 <= len(self.state_shape) <= 3:
            raise SettingError("state_shape", "give [variables], [variables, x] or [variables, y, x].")
        if not (self.path or self.val_path or self.test_path):
            of_files = ("variables", "state_shape", "periodic", "time_axis", "time_column", "dimensions")
            self.refuse("generated data", *of_files)
        sites = 3 if self.system == "lorenz63" else self.sites
        refuse_too_many("members", (self.members + self.val_members) * self.snapshots * sites)

    def refuse(self, kind: str, *keys: str) -> None:
        """Raise if any of these settings is given, since they do not apply to that kind of data."""
        for key in keys:
            if getattr(self, key) is not None:
                raise SettingError(key, f"does not apply to {kind}. Leave it out.")


class ObservedLorenzDataConfig(LorenzDataConfig):
    """Which sparse, noisy observations are read or simulated. They are always standardised."""

    path: Path | None = setting(None, COMMON, VALIDATION)
    """Your observations: a table, or NetCDF with gaps. A table has the columns time, site, value and error. By
    default, generated trajectories are observed."""
    system: Literal["lorenz96", "lorenz63", "two_scale", "kuramoto_sivashinsky"] = setting("lorenz96")
    """The system that is generated and observed if there is no path."""
    phases: bool = setting(False, FIXED)
    """This must stay off, since the assimilation does not know the time of day."""
    obs_sigma: float | None = setting(None, COMMON, above=0)
    """The observations' error, where the file gives none. It is a standard deviation, and 1 for generated data."""
    obs_fraction: float = setting(0.5, above=0, at_most=1)
    """The fraction of a generated system's sites that is observed at each time. They are drawn anew each time."""
    interval: float | None = setting(None, COMMON, FIXED, above=0)
    """The time that one call of the network stands for. With dates it is in seconds. The default is a NetCDF file's
    step, or the usual step between a table's times."""
    filter_members: int = setting(12, STAGED, at_least=2, at_most=1000)
    """The size of the ensemble that assimilates the observations."""
    passes: int = setting(2, STAGED, TRAINING, at_least=1, at_most=1000)
    """The number of passes over the analysis in an epoch."""

    def check(self) -> None:
        super().check()
        self.refuse("observations", "time_column", "time_axis", "forcings")
        if self.phases:
            raise SettingError("phases", "is not supported with observations alone. Leave it out.")


def _names_in(given: list[str] | str | None) -> list[str] | None:
    """Return a setting's names as a list, also where they were given with commas."""
    names = [name.strip() for name in given.split(",")] if isinstance(given, str) else given
    return names and list(dict.fromkeys(names))


def refuse_too_many(key: str, values: int) -> None:
    """Raise if a setting would make more values than are held in memory."""
    if values > MAX_VALUES:
        raise SettingError(key, f"that would make {values:,} values, and the limit is {MAX_VALUES:,}. Give fewer.")
