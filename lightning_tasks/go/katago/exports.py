"""The checkpoints that KataGo's export script turns into the engine's files."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_tasks.core import checks
from lightning_tasks.core.console import display_path, echo
from lightning_tasks.core.errors import SettingError
from lightning_tasks.core.files import PathLike, reporting_write_errors
from lightning_tasks.go.katago.checkpoint import as_katago_checkpoint, write_katago_checkpoint
from lightning_tasks.runtime import internals
from lightning_tasks.runtime.random_state import generator, run_seed

_EXPORT_DRAW = 20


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
