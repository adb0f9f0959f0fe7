"""The LightningDataModule over trajectories."""

from typing import Any, Literal

import numpy as np
import torch

from lightning_tasks.core import checks
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.core.files import PathLike
from lightning_tasks.datamodules.base import SPLIT_OF_STAGE, DataModule
from lightning_tasks.datamodules.lorenz.batches import EvaluationWindows, Starts, TrainingWindows
from lightning_tasks.datamodules.lorenz.dynamics import MAX_VALUES, Ensemble, Truth
from lightning_tasks.datamodules.lorenz.files import Trajectories, read_trajectories
from lightning_tasks.runtime.loader import ResumableLoader

_USUAL_SIZES = (0.05, 20)  # of values that the presets' learning rates and clamp suit
_FRESH_MEMBERS_SEED = 2**31


class LorenzDataModule(DataModule):
    """A Lorenz-96 ensemble, or your own trajectories. A batch is (N, 1 + rollout, sites) windows.

    Args:
        path: An .npy or .npz file of (members, time, sites) or (time, sites), or a CSV file of time by sites. Default:
            an ensemble is generated.
        val_path: Validation trajectories. Default: the array val in ``path``, else ``val_fraction`` of it.
        test_path: Those for ``test``. Default: the array test in ``path``, else the validation ones.
        batch_size: Training windows per device.
        val_batch_size: The same for evaluation.
        rollout: The leads in a window, and in a prediction.
        val_fraction: The fraction of a file that is held out: its last members, or if they are few, the end of each.
        standardize: Scale the data to the training part's mean 0 and deviation 1, together or per_site. The model keeps
            the scaling, and takes and gives the data's own units.
        time_column: Whether a CSV file's first column is the time. Default: found out from its name or its values.
        shuffle: Draw a new order for each epoch.
        members: Of the generated training ensemble.
        val_members: Of the validation one.
        snapshots: The length of each member's series.
        sites: On the ring.
        forcing: F.
        time_step: Of the integration.
        snapshot_steps: Steps from one snapshot to the next, which is what one call of a network stands for.
        spinup: Steps that a member takes before its first snapshot. More make the ensemble wider.
        perturbation: The standard deviation of the noise that sets a member apart from the base state.
        ensemble_seed: For the base state and the members.
        val_seed: Draw the validation members from this, so that they do not change with ``members``. Default: they
            follow the training members in one stream, as in the original.
        num_workers: Processes that gather windows ahead. With 0 the data stays on the device, which is faster.
        seed: For the order. Default: that of ``seed_everything``.
    """

    fixed_settings = ("standardize",)
    neutral_settings = ("test_path", "val_batch_size", "num_workers")
    settings_of_path = ("time_column",)
    staged_settings = ("rollout", "batch_size")

    def __init__(
        self,
        path: PathLike | None = None,
        val_path: PathLike | None = None,
        test_path: PathLike | None = None,
        batch_size: int = 250,
        val_batch_size: int = 2000,
        rollout: int = 10,
        val_fraction: float = 0.1,
        standardize: bool | Literal["per_site"] = False,
        time_column: bool | None = None,
        shuffle: bool = True,
        members: int = 100,
        val_members: int = 100,
        snapshots: int = 21,
        sites: int = 40,
        forcing: float = 8.0,
        time_step: float = 0.01,
        snapshot_steps: int = 5,
        spinup: int = 100,
        perturbation: float = 0.1,
        ensemble_seed: int = 0,
        val_seed: int | None = None,
        seed: int | None = None,
        num_workers: int = 0,
    ) -> None:
        super().__init__(path, val_path, test_path, num_workers, seed)
        self.batch_size, self.rollout, self.shuffle, self.time_column = batch_size, rollout, shuffle, time_column
        self.val_batch_size = checks.count("val_batch_size", val_batch_size)
        self.val_fraction = checks.number("val_fraction", val_fraction, at_least=0, at_most=0.9)
        self.standardize = standardize if standardize == "per_site" else checks.flag("standardize", standardize)
        self.members, self.val_members = checks.count("members", members), checks.count("val_members", val_members)
        self.snapshots = checks.count("snapshots", snapshots, at_least=2)
        self.val_seed = checks.optional_seed("val_seed", val_seed)
        ensemble_seed = checks.optional_seed("ensemble_seed", ensemble_seed) or 0
        self._ensemble = Ensemble(sites, forcing, time_step, snapshot_steps, spinup, perturbation, ensemble_seed)
        _refuse_too_many("members", (self.members + self.val_members) * self.snapshots * self._ensemble.sites)
        self._splits: dict[str, Trajectories] = {}
        self._whole: Trajectories | None = None
        self.settings_changed()

    @property
    def system(self) -> Ensemble | None:
        """The equations behind the data, unless it is from a file."""
        return self._ensemble if self.path is None else None

    def settings_changed(self) -> None:
        self.batch_size = checks.count("batch_size", self.batch_size)
        self.rollout = checks.count("rollout", self.rollout, at_most=10_000)

    def trajectories(self, stage: str) -> Trajectories:
        """What a stage reads. ``predict`` reads all of the file, or the validation members."""
        splits = self._load()
        if stage == "predict":
            return self._whole or splits["val"]
        if (found := splits.get(SPLIT_OF_STAGE[stage], splits.get("val"))) is None:
            raise InputError(f"{self.path}: has no validation part. Give data.val_path, or a data.val_fraction.")
        return found

    def statistics(self) -> tuple[list[float], list[float]]:
        """The training part's mean and deviation, as ``standardize`` asks for them."""
        states, axes = self.trajectories("fit").states, (0, 1) if self.standardize == "per_site" else None
        mean, std = (np.atleast_1d(reduce(states, axes, np.float64)) for reduce in (np.mean, np.std))
        return mean.tolist(), np.where(std.astype(np.float32) > 0, std, 1.0).tolist()

    def truth(self, members: int, leads: int) -> Truth:
        """Trajectories that training has not seen: fresh members, or so much as the validation part has."""
        if (system := self.system) is not None:
            _refuse_too_many("leads", members * leads * system.sites)
            starts = system.members(members, np.random.RandomState(_FRESH_MEMBERS_SEED))
            climate = system.attractor(20, 100).reshape(-1, system.sites)
            return Truth(system.trajectories(starts, leads + 1), climate, system.interval)
        splits = self._load()
        states = splits.get("val", splits["train"]).states
        if states.shape[1] < 2:
            raise InputError(f"{self.path}: its validation part has no two snapshots. Give a longer series.")
        # Of one long series, half of the length is left for the forecasts to start in.
        leads = min(leads, states.shape[1] - 1 if len(states) > 1 else states.shape[1] // 2)
        windows = np.lib.stride_tricks.sliding_window_view(states, leads + 1, axis=1).swapaxes(2, 3)
        total = windows.shape[0] * windows.shape[1]
        _refuse_too_many("leads", min(members, total) * leads * states.shape[2])
        chosen = np.divmod(np.linspace(0, total - 1, min(members, total)).astype(int), windows.shape[1])
        return Truth(windows[chosen], splits["train"].states.reshape(-1, states.shape[2]), None)

    def setup(self, stage: str) -> None:
        self._load()

    def check_input(self, stage: str, world_size: int = 1) -> str:
        data = self.trajectories(stage)
        if stage == "predict":
            return data.describe()
        if self._window_count(data) < world_size and stage == "fit":
            raise InputError(f"{data.origin or 'data.members'}: has fewer windows than there are devices. Give more.")
        if stage != "fit":
            return data.describe()
        size = float(np.abs(data.states[:100, :1000]).mean())
        is_off_scale = self.path and not self.standardize and not _USUAL_SIZES[0] < size < _USUAL_SIZES[1]
        advice = f"\n        Its values are about {size:.2g} in size, so --data.standardize true may be needed."
        advice *= bool(is_off_scale)
        if (val := self._load().get("val")) is None:
            return f"{data.describe()}; validation on nothing{advice}"
        self._window_count(val)
        if val.sites != data.sites:
            raise InputError(f"{val.origin}: has {val.sites} sites, and the training data {data.sites}. Give as many.")
        return f"{data.describe()}; validation on {val.describe().partition(', with')[0]}{advice}"

    def train_dataloader(self) -> ResumableLoader:
        states, seed = self._tensor("fit"), self._seed if self.shuffle else None
        batches = TrainingWindows(states.cpu() if self.num_workers else states, self.rollout, self.batch_size, seed)
        return self._reading_ahead(batches) if self.num_workers else ResumableLoader(batches)

    def val_dataloader(self) -> Any:
        if "val" not in self._load():
            return []
        return ResumableLoader(EvaluationWindows(self._tensor("validate"), self.rollout, self.val_batch_size))

    def test_dataloader(self) -> ResumableLoader:
        return ResumableLoader(EvaluationWindows(self._tensor("test"), self.rollout, self.val_batch_size))

    def predict_dataloader(self) -> ResumableLoader:
        return ResumableLoader(Starts(self._tensor("predict"), self.rollout, self.val_batch_size))

    def _window_count(self, data: Trajectories) -> int:
        members, snapshots, _ = data.states.shape
        if snapshots > self.rollout:
            return members * (snapshots - self.rollout)
        if data.origin is None:
            raise SettingError(
                "rollout", f"needs {self.rollout + 1} snapshots, and there are {snapshots}. Raise data.snapshots."
            )
        part, more = (f"{data.part}it ", ", or change data.val_fraction") if data.part else ("", "")
        raise InputError(
            f"{data.origin}: {part}has {snapshots} snapshots, and a rollout of {self.rollout} needs "
            f"{self.rollout + 1}. Give a longer series or a shorter data.rollout{more}."
        )

    def _tensor(self, stage: str) -> torch.Tensor:
        self.check_input(stage, 1 if self.trainer is None else self.trainer.world_size)
        data = self.trajectories(stage)
        is_double = self.trainer is not None and self.trainer.precision == "64-true"
        device = None if self.trainer is None else self.trainer.strategy.root_device
        return torch.tensor(data.states, dtype=torch.float64 if is_double else torch.float32, device=device)

    def _load(self) -> dict[str, Trajectories]:
        if not self._splits:
            splits = self._generate() if self.path is None else read_trajectories(self.path, self.time_column)
            self._whole = None if self.path is None else splits["train"]
            for name, path in self._given_paths.items():
                if name != "train":
                    own = read_trajectories(path, self.time_column)
                    splits[name] = own.get(name, own["train"])
            if "val" not in splits and self.val_fraction:
                splits["train"], splits["val"] = splits["train"].split(self.val_fraction)
            self._splits = splits
        return self._splits

    def _generate(self) -> dict[str, Trajectories]:
        system, stream = self._ensemble, self._ensemble.stream()
        val_stream = stream if self.val_seed is None else np.random.RandomState([self.val_seed, 1])
        starts = np.concatenate([system.members(self.members, stream), system.members(self.val_members, val_stream)])
        states = system.trajectories(starts, self.snapshots)
        return {"train": Trajectories(states[: self.members]), "val": Trajectories(states[self.members :])}


def _refuse_too_many(key: str, values: int) -> None:
    if values > MAX_VALUES:
        raise SettingError(key, f"that would make {values:,} values, and the limit is {MAX_VALUES:,}. Give fewer.")
