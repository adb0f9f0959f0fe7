"""``validate``, ``test`` and ``predict``: finding the weights, and recording the result."""

import signal
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer

from lightning_tasks.api import identity
from lightning_tasks.api.lightning_context import quiet_lightning, running, threads_for
from lightning_tasks.api.loading import SavedRun
from lightning_tasks.api.options import Option, Request, flatten
from lightning_tasks.api.settings import Settings
from lightning_tasks.api.trainers import evaluation_trainer
from lightning_tasks.api.workload import check_data, describe_task
from lightning_tasks.runtime.checkpoint_format import Weights, read_checkpoint
from lightning_tasks.runtime.console import say, shown, warn
from lightning_tasks.runtime.counters import Counters
from lightning_tasks.runtime.errors import InputError, RunFailed
from lightning_tasks.runtime.files import PathLike, absolute, writing
from lightning_tasks.runtime.metrics_log import COMMAND
from lightning_tasks.runtime.progress import EvaluationProgress, format_table
from lightning_tasks.runtime.run_folder import RunFolder


@dataclass(frozen=True)
class Subject:
    """A task with the weights to evaluate, where they came from, and the folder that gets the result."""

    settings: Settings
    task: LightningModule
    saved: SavedRun | None
    weights: str
    folder: Path

    @property
    def weights_path(self) -> str | None:
        """None for pretrained weights."""
        return self.settings.sections["model"].values.get("init_from") if self.saved is None else str(self.saved.path)

    def build_data(self, stage: str, trainer: Trainer) -> LightningDataModule | None:
        data = self.settings.build("data")
        for line in check_data(self.settings, self.task, data, stage, trainer):
            say(line)
        return data


def evaluate(command: str, request: Request, source: str | None, weights: Weights) -> dict[str, float]:
    """Run ``validate`` or ``test``, print the figures, and append them to the run's metrics."""
    with quiet_lightning():
        subject, started = find_subject(request, source, weights), time.monotonic()
        settings = subject.settings
        trainer = evaluation_trainer(settings, [EvaluationProgress(), _DieOnSigterm()], one_device=False)
        data = subject.build_data(command, trainer)
        with settings.explaining(), running(trainer), threads_for(subject.task):
            results = getattr(trainer, command)(subject.task, datamodule=data, verbose=False)
        figures = {name: value for result in results for name, value in result.items()}
        if trainer.is_global_zero:
            say(getattr(subject.task, "format_results", format_table)(figures))
            _record(subject, command, figures, time.monotonic() - started)
        return figures


def predict(request: Request, source: str | None, weights: Weights, out: str | None) -> Path:
    """Write the task's predictions for all of ``data.path``, in order, on one device."""
    with quiet_lightning():
        subject = find_subject(request, source, weights)
        task: Any = subject.task
        if not hasattr(task, "writing_predictions"):
            raise InputError(
                f"model: {type(task).__name__} does not say how to write predictions. Use Trainer.predict."
            )
        path = subject.folder / task.predictions_name if out is None else _output_path(out, task.predictions_name)
        read = subject.settings.sections["data"].values.get("path") if "data" in subject.settings.sections else None
        # A table is never among a folder's pictures.
        is_read = read and path.resolve().is_relative_to(Path(read).resolve()) and path.suffix.lower() != ".csv"
        if out is not None and is_read and path.is_file():
            raise InputError(f"--out: {shown(path)} is among the data that is to be read. Give another file.")
        writer = _PredictionWriter()
        trainer = evaluation_trainer(subject.settings, [EvaluationProgress(), _DieOnSigterm(), writer], one_device=True)
        data = subject.build_data("predict", trainer)
        make_parent(path)
        with (
            writing(path),
            task.writing_predictions(path) as writer.write,
            subject.settings.explaining(),
            running(trainer),
        ):
            trainer.predict(task, datamodule=data, return_predictions=False)
        say(f"Wrote {shown(path)}")
        return path


def make_parent(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{path}: its folder cannot be made ({error.strerror}). Give another --out.") from error


def _output_path(out: str, default_name: str) -> Path:
    path, suffix = absolute(out), Path(default_name).suffix
    if not suffix:  # the predictions are a folder
        return path
    if path.is_dir() or not path.suffix:
        return path / default_name
    if path.suffix.lower() != suffix:
        raise InputError(f"--out: {out} does not end in {suffix}. Give such a file, or a folder.")
    return path


def settings_with(request: Request, source: str | None) -> tuple[Settings, SavedRun | None]:
    """The request on top of the config that ``--from`` brings, and that checkpoint."""
    saved = None if source is None else SavedRun.find(source)
    stored = [] if saved is None else flatten(saved.evaluation_config(), shown(saved.path), layer=-1)
    if any(option.key == "data.path" for option in request.options):  # it would lose to these
        trained_on = [option.text for option in stored if option.key == "data.path"]
        stored = [option for option in stored if option.key not in ("data.val_path", "data.test_path")]
        settings = Settings([*stored, *request.options])
        data = settings.sections.get("data")
        if stored and data and hasattr(data.cls, "settings_of_path") and data.values["path"] not in (None, *trained_on):
            # None of this data was trained on, so none is held back, and how the other was stored does not apply.
            dropped = [f"data.{key}" for key in data.cls.settings_of_path]
            stored = [option for option in stored if option.setting not in dropped]
            stored.append(Option("data.val_path", data.values["path"], None, layer=-1))
    return Settings([*stored, *request.options]), saved


def find_subject(request: Request, source: str | None, weights: Weights) -> Subject:
    settings, saved = settings_with(request, source)
    if saved is not None and settings.ckpt_path is not None:
        raise InputError("ckpt_path: --from names the weights too. Give one of them.")
    folder = identity.folder_for(request, settings)
    if saved is None and (saved := _find_weights(request, settings, folder)) is not None:
        settings = _in_stage_of(saved, request, settings)

    settings.seed_everything()
    if saved is None:
        task = settings.build("model", **({} if weights == "auto" else {"init_weights": weights}))
        say(f"Model:  {describe_task(task, settings)}")
        return Subject(settings, task, None, getattr(task, "initial_weights", "live"), folder)
    _refuse_other_network(request, settings, saved)
    task = settings.build("model", **saved.fixed_arguments(settings.sections["model"].cls))
    name = saved.load_into(task, weights)
    say(f"Model:  {describe_task(task, settings)}; {name} weights from {shown(saved.path)} (step {saved.step:,})")
    return Subject(settings, task, saved, name, identity.chosen_folder(settings) or saved.folder or folder)


def find_named_subject(source: PathLike, preset: str, weights: Weights, overrides: Mapping[str, Any] | None) -> Subject:
    """For a workload's own command: from a config, a run, or a file of weights alone, which goes into ``preset``."""
    path, typed = absolute(source), list((overrides or {}).items())
    if path.suffix.lower() in (".yaml", ".yml"):
        return find_subject(Request.of([source], typed), None, weights)
    if path.is_file() and (path.suffix.lower() == ".safetensors" or "state_dict" not in read_checkpoint(path)):
        return find_subject(Request.of([preset], [("model.init_from", str(path)), *typed]), None, weights)
    return find_subject(Request.of([], typed), str(source), weights)


def _find_weights(request: Request, settings: Settings, folder: Path) -> SavedRun | None:
    """The checkpoint to evaluate, or None for the file given as ``init_from`` or the pretrained weights."""
    if settings.ckpt_path not in (None, "last", "best"):
        return SavedRun.find(str(settings.ckpt_path))
    init_from = settings.sections["model"].values.get("init_from")
    places = [folder]
    if init_from is None and identity.chosen_folder(settings) is None:
        places.append(identity.plain_folder(request, settings))
    for place in places:
        store = RunFolder(place).checkpoints
        if not store.candidates():
            continue
        if settings.ckpt_path is not None:
            return SavedRun.find(store.last if settings.ckpt_path == "last" else store.best)
        saved = SavedRun.find(place)
        if init_from in (None, identity.flat(saved.entry.get("config", {})).get("model.init_from")):
            return saved
    if (init_from is not None or settings.sections["model"].values.get("pretrained")) and settings.ckpt_path is None:
        return None
    raise InputError(
        f"No weights to evaluate: {' and '.join(dict.fromkeys(map(shown, places)))} has no checkpoint. "
        "Run fit first, or give --from, --ckpt_path or --model.init_from."
    )


def _in_stage_of(saved: SavedRun, request: Request, settings: Settings) -> Settings:
    """With the settings of the stage that the checkpoint was written in, below those given on top of the config."""
    stage = flatten(saved.stage_config(), shown(saved.path), layer=0)
    if not stage:
        return settings
    first, later = ([option for option in request.options if (option.layer > 0) == on_top] for on_top in (False, True))
    return Settings([*first, *stage, *later])


def _refuse_other_network(request: Request, settings: Settings, saved: SavedRun) -> None:
    """A config's network gives way to the checkpoint's, but one that was asked for on top of it must not be ignored."""
    typed = {option.setting for option in request.options if option.layer > 0}
    for change in identity.changes_since(saved.entry.get("config", {}), settings):
        if change.key == "model" or (
            change.key in typed and change.key.startswith("model.") and identity.is_fixed(change.key, settings)
        ):
            raise InputError(
                f"{change}, which does not fit {shown(saved.path)}. Leave it out, or give other weights with --from."
            )


def _record(subject: Subject, command: str, figures: dict[str, float], seconds: float) -> None:
    checkpoint = {} if subject.saved is None else subject.saved.checkpoint
    data = subject.settings.sections["data"].values if "data" in subject.settings.sections else {}
    line = {
        "step": checkpoint.get("global_step", 0),
        "epoch": checkpoint.get("epoch", 0),
        "samples": checkpoint.get("callbacks", {}).get(Counters().state_key, {}).get("samples", 0),
        "seconds": round(seconds, 3),
        COMMAND: command,
        "weights": subject.weights,
        "checkpoint": subject.weights_path,
        "data": (data.get("test_path") if command == "test" else None) or data.get("val_path") or data.get("path"),
    }
    metrics = RunFolder(subject.folder).metrics
    try:
        with writing(subject.folder):
            subject.folder.mkdir(parents=True, exist_ok=True)
        metrics.append(line | figures)
    except RunFailed as error:
        warn(f"The figures were not recorded. {error}")
    else:
        say(f"Appended to {shown(metrics.path)}")


class _PredictionWriter(Callback):
    write: Callable[[Any], None]

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        self.write(outputs)


class _DieOnSigterm(Callback):
    """Lightning only notes the signal and evaluates on. There is nothing to save, so it may as well end the process."""

    def _restore_default(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    on_validation_start = on_test_start = on_predict_start = _restore_default
