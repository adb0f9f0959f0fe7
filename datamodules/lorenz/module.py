"""The LightningDataModule over trajectories."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_tasks.core.config import takes
from lightning_tasks.core.console import counted, display_path
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.datamodules.base import SPLIT_OF_STAGE, BuiltInDataModule
from lightning_tasks.datamodules.lorenz.batches import EvaluationWindows, Starts, TrainingWindows
from lightning_tasks.datamodules.lorenz.climatology import Climatology
from lightning_tasks.datamodules.lorenz.config import MAX_VALUES, LorenzDataConfig, refuse_too_many
from lightning_tasks.datamodules.lorenz.dynamics import Ensemble
from lightning_tasks.datamodules.lorenz.files import read_trajectories
from lightning_tasks.datamodules.lorenz.layout import STATIC_FIELD
from lightning_tasks.datamodules.lorenz.spec import LorenzRequirements, ServedTrajectories
from lightning_tasks.datamodules.lorenz.stored import Stored
from lightning_tasks.datamodules.lorenz.trajectories import Trajectories, Windows, rows_at, share_a_stretch
from lightning_tasks.datamodules.lorenz.truth import Truth
from lightning_tasks.datamodules.lorenz.values import mean_and_std
from lightning_tasks.datamodules.splits import no_test_data
from lightning_tasks.runtime.loader import ResumableLoader

_FRESH_MEMBERS_SEED = 2**31
_TEST_STREAM = 2
_MOST_UNLIKE_SCALES = 20  # the deviation of one variable over all of its sites, in deviations of its usual site
_OF_ENSEMBLE = ("members", "val_members", "snapshots", "val_seed")
_OF_SYSTEM = ("system", "sites", "forcing", "time_step", "snapshot_steps", "spinup", "perturbation", "ensemble_seed")
_SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}


class LorenzDataModule(BuiltInDataModule):
    """An ensemble of a chaotic system, or your own trajectories. A batch is (N, 1 + rollout, sites) windows."""

    config: LorenzDataConfig
    serves_observations = False

    @takes(LorenzDataConfig)
    def __init__(self, config: LorenzDataConfig) -> None:
        super().__init__(config)
        self._ensemble = Ensemble.of(config)
        self._splits: dict[str, Trajectories] = {}
        self._whole: Trajectories | None = None  # all of ``path``, for predict
        self._forecast_members: int | None = None

    @property
    def system(self) -> Ensemble | None:
        """The equations behind the data, or None if it is from a file."""
        return self._ensemble if self.config.path is None else None

    def data_spec(self, stage: str, required: Any = None) -> ServedTrajectories:
        config, statistics = self.config, None
        if isinstance(required, LorenzRequirements):
            self._forecast_members = required.members
            if stage == "predict" and (data := self.trajectories(stage)).states.shape[1] == 1:
                self._whole = self._single_state(data, required.outline)
            by_default = required.scales_by_default and not (config.path is None and required.keeps_generated_units)
            is_wanted = by_default if config.standardize is None else config.standardize
            # The filter's first members and its noise are in standard deviations, so observations are always scaled.
            if stage == "fit" and not required.is_scaled and (is_wanted or self.serves_observations):
                statistics = self.statistics()
        return ServedTrajectories(
            self.trajectories(stage), self.system, statistics, config.rollout, config.phases, self.serves_observations
        )

    def unused_settings(self, stage: str) -> dict[str, str]:
        """Return the settings that have no effect. Besides Lightning's, ``stage`` may be forecast or assimilate."""
        unused = super().unused_settings(stage)
        if stage != "fit":
            unused["members"] = "it counts the training members, and data.val_members counts the others"
        if stage in ("forecast", "assimilate"):
            unused |= dict.fromkeys(
                (*_OF_ENSEMBLE, "rollout", "val_batch_size", "phases"), "it is for Lightning's loops"
            )
        elif not self.trajectories(stage).layout.clock.has_dates:
            unused["phases"] = "the data has no dates"
        if stage in ("validate", "predict"):
            unused["test_path"] = f"{stage} does not read the test data"
        if stage == "test" or (stage == "predict" and self.config.path is not None):
            unused |= dict.fromkeys(
                ("val_path", "val_fraction", "val_from"), f"{stage} does not read the validation data"
            )
        if self.config.path is None:
            unused["val_fraction"] = "generated data has validation members of its own"
        else:
            unused |= dict.fromkeys((*_OF_ENSEMBLE, *_OF_SYSTEM), "it is for generated data, and data.path is given")
            if "val" in self._load() and not self._splits["val"].part:
                unused["val_fraction"] = "the validation data is given apart"
            if self.config.val_from is not None:
                unused["val_fraction"] = "data.val_from says where the validation data begins"
        return unused

    def trajectories(self, stage: str) -> Trajectories:
        """Return what a stage reads. ``predict`` reads all of the file, or the generated validation members."""
        splits = self._load()
        if stage == "predict":
            return self._whole or splits["val"]
        if stage == "test" and "test" not in splits:
            if self.config.path is not None:
                raise no_test_data("Give one as data.test_path or data.test_from, or as the array test of an .npz file")
            splits["test"] = self._generate_test()
        if (found := splits.get(SPLIT_OF_STAGE[stage])) is None:
            raise InputError(f"{self.config.path}: has no validation part. Give data.val_path, or a data.val_fraction.")
        return found

    def places_in_validation(self, numbers: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the ``member`` and the first ``snapshot`` of validation windows, as the whole data counts them."""
        data = self.trajectories("validate")
        members, starts = data.starts(self.config.rollout).locate(numbers)
        return {"member": members + data.first[0], "snapshot": starts + data.first[1]}

    def held_out(self) -> Trajectories:
        """Return trajectories that were not trained on: a file's test ones, or else the validation ones."""
        stage = "test" if self.config.path and self.forecasts_on_test_data else "validate"
        self.check_splits(stage)
        return self.trajectories(stage)

    @property
    def forecasts_on_test_data(self) -> bool:
        """Whether ``truth`` gives data that chose nothing: new members, or a file's test part."""
        return self.config.path is None or "test" in self._load()

    @property
    def can_score_forecasts(self) -> bool:
        """Whether there are whole states that were not trained on."""
        return bool(self._load().keys() & {"val", "test"})

    def statistics(self) -> tuple[list[float], list[float]]:
        """Return the training part's mean and standard deviation, as ``standardize`` asks for them."""
        data = self.trajectories("fit")
        states, grid = data.climate(), data.layout.grid
        groups = states.reshape(
            len(states), data.sites if self.config.standardize == "per_site" else grid.variables, -1
        )
        mean, std = mean_and_std(groups)
        is_guessed = self.config.path is not None and data.layout.fields is None and self.config.state_shape is None
        if is_guessed and std.size == 1 and 0 < _MOST_UNLIKE_SCALES * np.median(states.std(axis=0)) < std.item():
            raise SettingError(
                "state_shape",
                f"the sites of {data.origin} are too unlike in size to be taken for one quantity. Give [{data.sites}] "
                f"for separate variables, or [1, {data.sites}] for one variable on a ring.",
            )
        repeats = groups.shape[2] if groups.shape[1] > 1 else 1
        return mean.repeat(repeats).tolist(), std.repeat(repeats).tolist()

    def known_steps(self) -> Windows | None:
        """Return states with their true successors, by which a surrogate's error can be measured."""
        if (system := self.system) is not None:
            return Trajectories(system.attractor(40, 6), system.layout).sample(leads=1)
        return self.trajectories("fit").sample(leads=1)

    def truth(self, members: int, leads: int, with_climatology: bool = True) -> Truth:
        """Return trajectories that training has not seen: new members, or as much as the held-out part has.

        A file's climatology has the daily and yearly cycles of its training part, and takes a while to fit.
        """
        if (system := self.system) is not None:
            refuse_too_many("leads", members * leads * system.sites)
            starts = system.members(members, np.random.RandomState(_FRESH_MEMBERS_SEED))
            climate = system.attractor(20, 100).reshape(-1, system.sites)
            return Truth(system.trajectories(starts, leads + 1), climate, system.interval, system.layout)
        data = self.held_out()
        series, snapshots, sites = data.states.shape
        if snapshots < 2:
            raise InputError(f"{self.config.path}: its held-out part has no two snapshots. Give a longer series.")
        # Of one long series, half of the length is left for the forecasts to start in.
        leads = min(leads, snapshots - 1 if series > 1 else snapshots // 2)
        refuse_too_many("leads", leads * sites)
        numbers, training = data.spread(min(members, MAX_VALUES // (leads * sites)), leads), self.trajectories("fit")
        windows, phases, forcings = data.windows(numbers, leads)
        days = data.layout.clock.days(data.starts(leads).locate(numbers)[1][:, None] + np.arange(leads + 1))
        climatology = Climatology.of(training) if with_climatology else None
        return Truth(windows, training.climate(), None, data.layout, phases, forcings, climatology, days)

    def setup(self, stage: str) -> None:
        self._load()

    def check_splits(self, stage: str) -> None:
        """Raise if two splits are the same data, or hold the same stretch of a series as two cuts of a file can."""
        super().check_splits(stage)
        if stage not in ("fit", "test") or not self._given_paths:
            return
        pairs = [("val", "train"), ("test", "val")] if stage == "fit" else [("test", "val")]
        if self.config.test_path is None or self.config.test_path != self.config.path:
            pairs.append(("test", "train"))
        for split, other in pairs:
            first, second = self._load().get(split), self._load().get(other)
            if first is None or second is None or first.part or (first.origin == second.origin and second.part):
                continue
            self._refuse_shared_files(split, other)
            are_loaded = isinstance(first.states, np.ndarray) and isinstance(second.states, np.ndarray)
            if are_loaded and share_a_stretch(np.asarray(first.states), np.asarray(second.states)):
                raise InputError(
                    f"{first.origin}: has a stretch of snapshots that is {_SPLIT_NAMES[other]} data too, so its scores "
                    f"would be too good. Give {_SPLIT_NAMES[split]} data from other times or members."
                )

    def _refuse_shared_files(self, split: str, other: str) -> None:
        """Raise if two splits have a file of their state in common, as two patterns can."""
        files = []
        for data in (self._splits[split], self._splits[other]):
            stacks = () if data.layout.fields is None else data.layout.fields.stacks.values()
            files.append({piece.path.resolve() for stack in stacks for piece in stack.pieces})
        if shared := sorted(files[0] & files[1]):
            raise SettingError(
                f"{split}_path",
                f"{display_path(shared[0])} is {_SPLIT_NAMES[other]} data too, so its scores would be too good. "
                "Give other files, or split by data.val_from and data.test_from.",
            )

    def check_input(self, stage: str, world_size: int = 1) -> str:
        data = self.trajectories(stage)
        if stage == "predict":
            if data.forcings is not None and data.forcings.shape[1] < 2:
                raise InputError(
                    f"{data.origin}: its forcings end with its state. Add their values at the later times."
                )
            return data.describe()
        windows = self._window_count(data)
        if stage != "fit":
            return data.describe()
        if windows < world_size:
            raise InputError(f"{data.origin or 'data.members'}: has fewer windows than there are devices. Give more.")
        if (val := self._load().get("val")) is None:
            return f"{data.describe()}; validation on nothing"
        self._window_count(val)
        if val.sites != data.sites:
            raise InputError(f"{val.origin}: has {val.sites} sites, and the training data {data.sites}. Give as many.")
        return f"{data.describe()}; validation on {val.describe().partition(', with')[0]}"

    def train_dataloader(self) -> ResumableLoader:
        config = self.config
        rows = self._tensors("fit", on_host=bool(config.num_workers))
        seed, left_out = self._seed if config.shuffle else None, self.trajectories("fit").left_out
        batches = TrainingWindows(
            leads=config.rollout,
            batch_size=config.batch_size,
            seed=seed,
            per_epoch=config.epoch_windows,
            left_out=left_out,
            **rows,
        )
        return self._reading_ahead(batches) if config.num_workers else ResumableLoader(batches)

    def val_dataloader(self) -> Any:
        return self._evaluation_loader("validate") if "val" in self._load() else []

    def test_dataloader(self) -> ResumableLoader:
        return self._evaluation_loader("test")

    def predict_dataloader(self) -> ResumableLoader:
        config, rows = self.config, self._tensors("predict")
        series, snapshots, _ = rows["states"].shape
        is_one = bool(self._forecast_members) and snapshots == 1
        size = series if is_one else max(config.val_batch_size // (self._forecast_members or 1), 1)
        return ResumableLoader(Starts(leads=0, batch_size=size, rollout=config.rollout, is_one_ensemble=is_one, **rows))

    def _evaluation_loader(self, stage: str) -> ResumableLoader:
        config, rows = self.config, self._tensors(stage)
        return ResumableLoader(EvaluationWindows(leads=config.rollout, batch_size=config.val_batch_size, **rows))

    def _single_state(self, data: Trajectories, trained_on: Mapping[str, Any]) -> Trajectories:
        """Complete a file of one time from the training data's outline, which knows its step and what is static."""
        if data.layout.fields is not None and self.config.path is not None:
            names = [name for name in data.layout.fields.names if STATIC_FIELD + name not in trained_on]
            if names and names != data.layout.fields.names:
                data = read_trajectories(self.config.path, self.config.changed(variables=names))["train"]
        if data.layout.clock.has_step:
            return data
        return replace(data, layout=data.layout.with_step_of(trained_on, data.origin))

    def _window_count(self, data: Trajectories) -> int:
        config = self.config
        members, snapshots, _ = data.states.shape
        if count := data.starts(config.rollout).count:
            return members * count
        if config.fold is not None and members < (config.folds or 0):
            raise SettingError(
                "folds", f"a fold's stretches of time are too short for a rollout of {config.rollout}. Give fewer."
            )
        if data.origin is None:
            raise SettingError(
                "rollout", f"needs {config.rollout + 1} snapshots, and there are {snapshots}. Raise data.snapshots."
            )
        if (
            data.part
            and self._whole is not None
            and self._whole.states.shape[0] == 1
            and self._whole.states.shape[1] < 4
        ):
            raise InputError(
                f"{data.origin}: has {counted(self._whole.states.shape[1], 'snapshot')} in all, which is too short "
                "to train and validate on. Give a longer series."
            )
        key = "test_from" if "test" in data.part else "val_fraction" if config.val_from is None else "val_from"
        part, more = (f"{data.part}it ", f", or change data.{key}") if data.part else ("", "")
        raise InputError(
            f"{data.origin}: {part}has {counted(snapshots, 'snapshot')}, and a rollout of {config.rollout} needs "
            f"{config.rollout + 1}. Give a longer series or a shorter data.rollout{more}."
        )

    def _tensors(self, stage: str, on_host: bool = False) -> dict[str, Any]:
        """Return a stage's ``states``, ``phases`` and ``forcings``. Those that are too large stay in their file."""
        self.check_input(stage, 1 if self.trainer is None else self.trainer.world_size)
        data = self.trajectories(stage)
        is_stored = isinstance(data.states, Stored) or isinstance(data.forcings, Stored)
        device = None if self.trainer is None or on_host or is_stored else self.trainer.strategy.root_device
        dtype = torch.float64 if self.trainer is not None and self.trainer.precision == "64-true" else torch.float32

        def placed(rows: np.ndarray | Stored | None, dtype: torch.dtype) -> torch.Tensor | Stored | None:
            return torch.tensor(rows, dtype=dtype, device=device) if isinstance(rows, np.ndarray) else rows

        snapshots, forcings = data.states.shape[1], data.forcings
        if isinstance(forcings, np.ndarray):  # a prediction reaches past the last state
            members, length = np.arange(len(forcings)), snapshots + (self.config.rollout if stage == "predict" else 0)
            forcings = rows_at(forcings, members, np.zeros_like(members), length)
        phases = data.layout.clock.phases(np.arange(snapshots)) if self.config.phases else None
        return {
            "states": placed(data.states, dtype),
            "phases": placed(phases, torch.float32),
            "forcings": placed(forcings, dtype),
        }

    def _load(self) -> dict[str, Trajectories]:
        if not self._splits:
            load = self._generate if self.config.path is None else partial(self._read, self.config.path)
            splits = dict(self._loaded_once("train", load))
            self._whole = None if self.config.path is None else splits["train"]
            for name, time in {"test": self.config.test_from, "val": self.config.val_from}.items():
                if time is not None:
                    splits["train"], splits[name] = splits["train"].split_at(f"{name}_from", time, _SPLIT_NAMES[name])
            for name, path in self._given_paths.items():
                if name != "train":
                    in_file = self._loaded_once(name, partial(self._read, path))
                    splits[name] = in_file.get(name, in_file["train"])
                    splits[name].layout.refuse_unlike(splits["train"].layout.outline(), splits[name].origin)
            if (fold := self.config.held_out_fold) is not None:
                splits["train"], splits["val"] = splits["train"].split_into_folds(*fold)
            elif "val" not in splits and self.config.val_fraction and not self.config.folds:
                splits["train"], splits["val"] = splits["train"].split(self.config.val_fraction)
            self._splits = splits
        return self._splits

    def _read(self, path: Path) -> dict[str, Trajectories]:
        return read_trajectories(path, self.config)

    def _generate(self) -> dict[str, Trajectories]:
        config = self.config
        system, stream = self._ensemble, self._ensemble.stream()
        val_stream = stream if config.val_seed is None else np.random.RandomState([config.val_seed, 1])
        starts = np.concatenate(
            [system.members(config.members, stream), system.members(config.val_members, val_stream)]
        )
        states = system.trajectories(starts, config.snapshots)
        parts = {"train": states[: config.members], "val": states[config.members :]}
        return {name: Trajectories(part, system.layout, part=system.title) for name, part in parts.items()}

    def _generate_test(self) -> Trajectories:
        config, system = self.config, self._ensemble
        stream = np.random.RandomState([system.seed if config.val_seed is None else config.val_seed, _TEST_STREAM])
        states = system.trajectories(system.members(config.val_members, stream), config.snapshots)
        return Trajectories(states, system.layout, part=system.title)
