"""The callbacks that keep KataGo's training folder and exports up to date, and taking over a run from its trainer."""

import hashlib
import os
import shutil
import time
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_tasks.callbacks.adaptive_weight_decay import AdaptiveWeightDecay
from lightning_tasks.callbacks.batch_renorm_schedule import BatchRenormSchedule
from lightning_tasks.callbacks.coordinator import Coordinator
from lightning_tasks.callbacks.swa_snapshots import SWASnapshots
from lightning_tasks.core import checks
from lightning_tasks.core.console import also_record_in, display_path, echo
from lightning_tasks.core.errors import SettingError
from lightning_tasks.core.files import PathLike, keep_copy, reporting_write_errors
from lightning_tasks.datamodules.go.module import GoDataModule
from lightning_tasks.go.katago.checkpoint import WRITER, as_katago_checkpoint, write_katago_checkpoint
from lightning_tasks.go.network import GoNetwork
from lightning_tasks.go.original import is_from_v117, plain_weight_names, read_go_checkpoint
from lightning_tasks.go.recipe import parameter_groups, v117_parameter_groups
from lightning_tasks.runtime import internals
from lightning_tasks.runtime.counters import Counters
from lightning_tasks.runtime.internals import datamodule_of
from lightning_tasks.runtime.random_state import generator, run_seed
from lightning_tasks.runtime.singleton import callbacks_of
from lightning_tasks.storage.checkpoint_format import ENTRY
from lightning_tasks.storage.metrics_file import MetricsFile

_EXPORT_DRAW = 20
CHECKPOINT = "checkpoint.ckpt"
_PREVIOUS_CHECKPOINTS = 4
_BATCHES_PER_LINE = 100
_METRICS_FILES = {"train": "metrics_train.json", "val": "metrics_val.json"}


class KataGoExports(Callback):
    """Writes ``<folder>/<prefix>-s<samples>-d<data rows>/model.ckpt`` at an epoch's end, and never overwrites one.

    Args:
        folder: The folder for the exports. The default is ``exports`` in the run folder.
        prefix: The start of each export's name. The default is the run folder's name.
        every_n_epochs: Export after every N epochs, counted across restarts.
        probability: The probability that an export is written when one is due.
    """

    def __init__(
        self,
        folder: PathLike | None = None,
        prefix: str | None = None,
        every_n_epochs: int = 1,
        probability: float = 1.0,
    ) -> None:
        self.folder, self.prefix = checks.optional_path("folder", folder), prefix
        if prefix is not None and Path(prefix).name != prefix:
            raise SettingError("prefix", f"got {prefix!r}; give a name without slashes.")
        self.every_n_epochs = checks.count("every_n_epochs", every_n_epochs)
        self.probability = checks.number("probability", probability, at_least=0, at_most=1)
        self.epochs_since_export = 0

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_last_batch or internals.is_fast_dev_run(trainer):
            return
        self.epochs_since_export += 1
        if self.epochs_since_export < self.every_n_epochs:
            return
        self.epochs_since_export = 0
        if generator(run_seed(), _EXPORT_DRAW, trainer.current_epoch).random() < self.probability:
            checkpoint = internals.dump_checkpoint(trainer)
            if trainer.is_global_zero:
                self._export(as_katago_checkpoint(checkpoint), Path(trainer.default_root_dir).absolute())

    def _export(self, checkpoint: dict[str, Any], run: Path) -> None:
        state = checkpoint["train_state"]
        name = f"{self.prefix or run.name}-s{state['global_step_samples']}-d{state['total_num_data_rows']}"
        target = (self.folder or run / "exports") / name
        if target.exists():
            return
        staging = target.with_name(f"{name}.tmp")  # which the export script passes over
        shutil.rmtree(staging, ignore_errors=True)
        write_katago_checkpoint(checkpoint, staging / "model.ckpt")
        with reporting_write_errors(target):
            staging.rename(target)
        echo(f"Exported {display_path(target)}")

    def take_over_katago_state(self, train_state: Mapping[str, Any]) -> None:
        self.epochs_since_export = int(train_state.get("export_cycle_counter", 0))

    def state_dict(self) -> dict[str, Any]:
        return {"epochs_since_export": self.epochs_since_export}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.epochs_since_export = state_dict["epochs_since_export"]


def digest_of(path: Path) -> str | None:
    """Return a file's SHA-256, which tells whether it is still the one that we read or wrote, or None without it."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class KataGoFolder(Callback):
    """Writes checkpoint.ckpt and its rotation, long-term checkpoints, train0.log and the two metrics files.

    They go into the run folder, as if ``train.py`` had been given that as ``-traindir``.

    Args:
        continue_from: At the run's start, take the optimiser, average and counters from this checkpoint, KataGo's or
            ours. The task must have been given it as ``init_from``, with ``init_counters``.
        longterm_every_hours: The hours of training between two long-term checkpoints, counted across restarts.
        saves: Whether to write the checkpoints.
    """

    def __init__(
        self, continue_from: PathLike | None = None, longterm_every_hours: float = 12.0, saves: bool = True
    ) -> None:
        self.continue_from = checks.optional_path("continue_from", continue_from)
        self.longterm_every_hours = checks.number("longterm_every_hours", longterm_every_hours, above=0)
        self.saves = saves
        self._folder = Path()
        self._writes = False
        self._line_at = time.monotonic()
        self._state: dict[str, Any] = {"digest": None, "samples": -1, "longterm_seconds": 0.0, "sizes": {}}

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._folder = Path(trainer.default_root_dir)
        self._writes = stage == "fit" and trainer.is_global_zero and not internals.is_fast_dev_run(trainer)
        if self._writes:
            self._folder.mkdir(parents=True, exist_ok=True)
            also_record_in(self._folder / "train0.log")

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._line_at = time.monotonic()
        if trainer.global_step == 0:
            self._state |= {"digest": digest_of(self._folder / CHECKPOINT), "samples": pl_module.initial_samples}
        if trainer.global_step == 0 and self.continue_from is not None:
            saved = read_go_checkpoint(self.continue_from)
            found = take_over(trainer, pl_module, as_katago_checkpoint(saved) if ENTRY in saved else saved)
            echo(
                f"Resuming from {display_path(self.continue_from)} at {pl_module.initial_samples:,} samples, "
                f"with its {', '.join(found)}."
            )
        if not self._writes:
            return
        for name in _METRICS_FILES.values():
            path = self._folder / name
            with reporting_write_errors(path):
                path.touch()
                # What was logged after the checkpoint is about to be logged again.
                os.truncate(path, min(path.stat().st_size, self._state["sizes"].get(name, path.stat().st_size)))
            self._state["sizes"][name] = path.stat().st_size

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if (batch_idx + 1) % _BATCHES_PER_LINE == 0 or trainer.is_last_batch:
            elapsed, self._line_at = time.monotonic() - self._line_at, time.monotonic()
            self._append("train", pl_module.training_line() | {"time_since_last_print": elapsed})

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if pl_module.last_validation and not trainer.sanity_checking:
            self._append("val", pl_module.last_validation)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.is_last_batch or not self.saves:
            return
        ours = internals.dump_checkpoint(trainer)
        if not self._writes:
            return
        checkpoint, seconds = as_katago_checkpoint(ours), Counters.of(trainer).seconds
        checkpoint[WRITER]["follows_samples"] = self._state["samples"]
        self._rotate_in(checkpoint)
        self._state |= {"digest": digest_of(self._folder / CHECKPOINT), "samples": Counters.of(trainer).samples}
        if seconds - self._state["longterm_seconds"] >= 3600 * self.longterm_every_hours:
            self._state["longterm_seconds"] = seconds
            name = f"{datetime.now(UTC):%Y%m%d-%H%M%S}.ckpt"
            write_katago_checkpoint(checkpoint, self._folder / "longterm_checkpoints" / name)

    def _rotate_in(self, checkpoint: Mapping[str, Any]) -> None:
        """Replace checkpoint.ckpt so that it always exists whole. KataGo refuses a folder with only earlier ones."""
        path, staged = self._folder / CHECKPOINT, self._folder / f"{CHECKPOINT}.tmp"
        previous = [self._folder / f"checkpoint_prev{age}.ckpt" for age in range(_PREVIOUS_CHECKPOINTS)]
        write_katago_checkpoint(checkpoint, staged)
        with reporting_write_errors(path):
            if path.exists():
                for older, newer in zip(previous[:0:-1], previous[-2::-1], strict=True):
                    if newer.exists():
                        newer.replace(older)
                keep_copy(path, previous[0])
            staged.replace(path)

    def _append(self, split: str, line: Mapping[str, float]) -> None:
        if self._writes:
            file = MetricsFile(self._folder / _METRICS_FILES[split])
            file.append(line)
            self._state["sizes"][file.path.name] = file.path.stat().st_size

    def state_dict(self) -> dict[str, Any]:
        return self._state | {"sizes": dict(self._state["sizes"])}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = dict(state_dict)


def take_over(trainer: Trainer, task: Any, checkpoint: Mapping[str, Any]) -> list[str]:
    """Give the optimiser, the callbacks and the data their state as training starts, and return what was found."""
    state, running = checkpoint.get("train_state") or {}, checkpoint.get("running_metrics") or {}
    pairs = {name: (total, running["weights"][name]) for name, total in running.get("sums", {}).items()}
    mean_norms = _mean_norms(pairs, is_from_v117(checkpoint), task.weight_norm_baselines)
    if is_from_v117(checkpoint):  # which measures other norms
        pairs = {name: pair for name, pair in pairs.items() if not name.startswith("norm_")}
    if trainer.is_global_zero:
        task.train_metrics.take_over(pairs)
    found = ["weights", *(["counters"] if state else [])]

    if states := _optimizer_states(task.network, trainer.optimizers[0], checkpoint.get("optimizer") or {}):
        trainer.optimizers[0].state.update(states)
        found.append("optimiser")

    average = dict(checkpoint.get("swa_model") or {})
    updates = int(average.pop("n_averaged", 0))
    for callback in [*callbacks_of(trainer, Callback), datamodule_of(trainer)]:
        if isinstance(callback, SWASnapshots):
            weights = {f"network.{name}": tensor.clone() for name, tensor in plain_weight_names(average).items()}
            counts = {"steps_since_update": 0, "samples_since_update": int(state.get("swa_sample_accum", 0))}
            callback.restore({"weights": weights if updates else {}, "updates": updates} | counts)
            callback.start(Coordinator.of(trainer))
            if updates:
                found.append("averaged weights")
        elif isinstance(callback, BatchRenormSchedule):
            limits = {"rmax": state.get("brenorm_rmax", 1.0), "dmax": state.get("brenorm_dmax", 0.0)}
            callback.restore(limits | {"moved_at_samples": None})
            callback.start(Coordinator.of(trainer))
        elif isinstance(callback, AdaptiveWeightDecay) and mean_norms:
            callback.restore(callback.state_dict() | mean_norms)
            callback.start(Coordinator.of(trainer))
        elif isinstance(callback, KataGoExports | GoDataModule):
            callback.take_over_katago_state(state)
    return found


def _mean_norms(pairs: Mapping[str, tuple[float, float]], of_v117: bool, steered: Collection[str]) -> dict[str, Any]:
    """Return AdaptiveWeightDecay's running means, if the checkpoint has them for the same groups."""
    groups = ("normal", "input") if of_v117 else ("normal",)
    found = [pairs.get(f"norm_{group}_batch", (0, 0)) for group in groups]
    if {*groups} != {*steered} or not all(weight > 0 for _, weight in found):
        return {}
    means = [torch.tensor((total / weight) ** 2 / 2 if of_v117 else total / weight) for total, weight in found]
    return {"mean_norms": dict(zip(groups, means, strict=True)), "mean_weight": found[0][1]}


def _optimizer_states(
    network: GoNetwork, optimizer: Optimizer, saved: Mapping[str, Any]
) -> dict[Tensor, dict[str, Tensor]]:
    """Return each parameter's saved state, or nothing for another kind of optimiser or groups that do not fit."""
    has_input_group = any(group.get("group_name") == "input" for group in saved.get("param_groups", []))
    groups = v117_parameter_groups(network) if has_input_group else parameter_groups(network)
    theirs: dict[Tensor, Mapping[str, Any]] = {}
    for group in saved.get("param_groups", []):
        parameters = list(groups.get(group.get("group_name"), {}).values())
        if len(parameters) != len(group["params"]):
            return {}
        group_states = [saved["state"].get(index, {}) for index in group["params"]]
        shapes = [buffer.shape for state in group_states if isinstance(buffer := state.get("momentum_buffer"), Tensor)]
        if group.get("use_muon") and shapes != [parameter.shape for parameter in parameters]:
            parameters.sort(key=lambda parameter: parameter.shape, reverse=True)  # as it has them on several devices
        theirs.update(zip(parameters, group_states, strict=True))
    states = {}
    for group in optimizer.param_groups:
        is_adam = "betas" in group and not group.get("muon")
        for parameter in group["params"]:
            state = theirs.get(parameter, {})
            tensors = {key: state.get(key) for key in (("exp_avg", "exp_avg_sq") if is_adam else ("momentum_buffer",))}
            if not all(
                isinstance(t, Tensor) and t.shape == parameter.shape and t.isfinite().all() for t in tensors.values()
            ):
                return {}
            states[parameter] = {key: torch.empty_like(parameter).copy_(state[key]) for key in tensors}
            if is_adam:
                states[parameter]["step"] = torch.tensor(float(state.get("step", 1)))
            rows = state.get("normuon_v")
            if optimizer.defaults.get("normuon") and isinstance(rows, Tensor) and rows.shape == parameter.shape[:1]:
                states[parameter]["normuon_v"] = rows.to(parameter, copy=True)
    return states
