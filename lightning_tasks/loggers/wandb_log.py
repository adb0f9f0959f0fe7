"""A run's copy in Weights & Biases, through Lightning's logger."""

import os
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger
from torch.optim import Optimizer

from lightning_tasks.core.config import takes
from lightning_tasks.core.errors import InputError, require_extra
from lightning_tasks.core.files import reporting_write_errors, write_text
from lightning_tasks.core.privacy import without_home
from lightning_tasks.loggers.config import WandbLogConfig
from lightning_tasks.loggers.media_log import FigureReceiver, finite_values
from lightning_tasks.storage.run_folder import RunFolder

_BINS = 64


class WandbLog(FigureReceiver):
    """Also logs to Weights & Biases. ``--logger wandb`` switches it on, and a resume continues the same W&B run."""

    @takes(WandbLogConfig)
    def __init__(self, config: WandbLogConfig) -> None:
        require_extra("wandb", "--logger wandb")
        self.config = config
        self._offline = config.offline or os.environ.get("WANDB_MODE") in ("offline", "dryrun")
        self._logger: _LoggerByOptimizerStep | None = None
        self._home_process = os.getpid()

    def follow(self, folder: RunFolder, config: Mapping[str, Any]) -> None:
        self._folder, self._run_config = folder, without_home(dict(config))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Connect to W&B. Only now is the folder this run's, and are the ranks known."""
        if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._logger = self._connected(trainer)
            trainer.loggers = [*trainer.loggers, self._logger]

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        every = self.config.histograms_every_n_steps
        if self._logger is None or every is None or trainer.global_step % every:
            return
        import wandb

        histograms: dict[str, Any] = {}
        for name, weight in pl_module.named_parameters():
            for kind, tensor in (("parameters", weight), ("gradients", weight.grad)):
                if weight.requires_grad and tensor is not None and (values := finite_values(tensor)).numel():
                    histograms[f"{kind}/{name}"] = wandb.Histogram(np_histogram=np.histogram(values.double(), _BINS))
        self._logger.log_metrics(histograms)

    def log_figure(self, path: Path) -> None:
        if self.config.figures and self._logger is not None:
            self._logger.log_image(path.stem, [str(path)])

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if os.getpid() != self._home_process:  # a spawned rank, which ends here
            self.finish()

    def finish(self, figures: Sequence[Path] = (), failed: bool = False) -> None:
        """Add the run's last figures and its checkpoint, and wait until all is sent."""
        if (logger := self._logger) is None:
            return
        self._logger, run, store = None, logger.experiment, self._folder.checkpoints
        for figure in figures:
            if self.config.figures and figure.stem not in logger.figure_names:
                logger.log_image(figure.stem, [str(figure)])
        best = next((path for path in (store.best, store.last) if path.is_file()), None)
        if self.config.artifact and best is not None:
            run.log_artifact(str(best), name=f"model-{run.id}", type="model", aliases=[best.stem])
        run.finish(exit_code=int(failed))

    def _connected(self, trainer: Trainer) -> "_LoggerByOptimizerStep":
        import wandb

        try:
            run = wandb.init(
                project=self.config.project,
                entity=self.config.entity,
                group=self.config.group,
                tags=self.config.tags,
                name=self.config.name or self._folder.path.name,
                id=self._run_id(),
                dir=self._folder.path,
                config=self._run_config,
                reinit="create_new",
                # Its capture of the console would take the progress bar's terminal away. Its metadata has the
                # command line and the user's paths, and with the code it would send uncommitted changes.
                settings=wandb.Settings(
                    console="off", quiet=True, x_disable_meta=True, save_code=False, disable_git=True
                ),
                resume="allow",  # offline too, where it has `wandb sync` continue counting from the part before
                mode="offline" if self._offline else None,
            )
        except wandb.Error as error:
            remedy = "Check the logger's settings."
            remedy += "" if self._offline else " Without a login, run `wandb login` or add --logger.offline true."
            raise InputError(f"logger: W&B says: {' '.join(str(error).split()).rstrip('.')}. {remedy}") from error
        run.define_metric("*", step_metric="trainer/global_step")
        return _LoggerByOptimizerStep(trainer, run)

    def _run_id(self) -> str:
        path = self._folder.path / "wandb" / "run-id.txt"
        with reporting_write_errors(path):
            if not path.is_file():
                path.parent.mkdir(exist_ok=True)
                write_text(path, secrets.token_hex(6))
            return path.read_text(encoding="utf-8").strip()


class _LoggerByOptimizerStep(WandbLogger):
    """Logs against the step of metrics.jsonl. Lightning's own logger is one step behind that."""

    def __init__(self, trainer: Trainer, run: Any) -> None:
        super().__init__(experiment=run)
        self._trainer, self.figure_names = trainer, set[str]()

    def log_image(self, key: str, images: list[Any], step: int | None = None, **kwargs: Any) -> None:
        self.figure_names.add(key)
        super().log_image(key, images, step, **kwargs)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        super().log_metrics(metrics, self._trainer.global_step)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Do nothing, as W&B already has the whole config."""
