"""``validate``, ``test`` and ``predict``: running them, and recording the result."""

import os
import signal
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback

from lightning_tasks.api.lightning_context import limited_threads, quiet_lightning, running
from lightning_tasks.api.loaded_model import LoadedModel, load_model, sources_for
from lightning_tasks.api.trainers import evaluation_trainer
from lightning_tasks.components.task import is_built_in
from lightning_tasks.core.console import display_path, echo, warn
from lightning_tasks.core.errors import InputError, RunFailed
from lightning_tasks.core.files import PathLike, absolute, make_parent, reporting_write_errors
from lightning_tasks.loggers.progress import EvaluationProgress
from lightning_tasks.runtime.counters import Counters
from lightning_tasks.runtime.hooks import is_default, task_hooks
from lightning_tasks.settings.options import ConfigSources
from lightning_tasks.storage.checkpoint_format import Weights
from lightning_tasks.storage.metrics_file import COMMAND
from lightning_tasks.storage.run_folder import RunFolder


def validate(
    source: PathLike | Mapping[str, Any], overrides: Mapping[str, Any] | None = None, weights: Weights = "auto"
) -> dict[str, float]:
    """Do what ``lightning-tasks validate`` does, and return the metrics.

    Args:
        source: A run, its folder or a checkpoint, as ``--from``; or a YAML file, a preset or settings, as for ``fit``.
        overrides: Settings on top, such as ``{"data.val_path": "other"}``.
        weights: live, averaged, or auto for those that the run validated.
    """
    return evaluate("validate", *sources_for(source, overrides), weights)


def test(
    source: PathLike | Mapping[str, Any], overrides: Mapping[str, Any] | None = None, weights: Weights = "auto"
) -> dict[str, float]:
    """The same on the test data."""
    return evaluate("test", *sources_for(source, overrides), weights)


def predict(
    source: PathLike | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    weights: Weights = "auto",
    out: PathLike | None = None,
) -> Path:
    """The same for ``predict``. Returns what it wrote, which lies in the run's folder unless ``out`` is given."""
    return predict_from(*sources_for(source, overrides), weights, None if out is None else os.fspath(out))


def evaluate(command: str, sources: ConfigSources, source: str | None, weights: Weights) -> dict[str, float]:
    """Run ``validate`` or ``test``, print the metrics, and append them to the run's metrics."""
    with quiet_lightning():
        loaded, started = load_model(sources, source, weights, loads_late=True), time.monotonic()
        settings, hooks = loaded.settings, task_hooks(loaded.task)
        trainer = evaluation_trainer(settings, _callbacks(loaded, weights), one_device=False)
        data = loaded.build_data(command, trainer)
        with settings.explaining(), running(trainer), limited_threads(hooks.useful_threads):
            results = getattr(trainer, command)(loaded.task, datamodule=data, verbose=False)
        metrics = {name: value for result in results for name, value in result.items()}
        if trainer.is_global_zero:
            echo(hooks.format_results(metrics))
            _record(loaded, command, metrics, time.monotonic() - started)
        return metrics


def predict_from(sources: ConfigSources, source: str | None, weights: Weights, out: str | None) -> Path:
    """Write the task's predictions for all of ``data.path``, in order, on one device."""
    with quiet_lightning():
        loaded = load_model(sources, source, weights, loads_late=True)
        task, hooks = loaded.task, task_hooks(loaded.task)
        if is_default(hooks.writing_predictions):
            name = type(task).__name__
            raise InputError(f"model: {name} does not say how to write predictions. Use Trainer.predict.")
        path = loaded.folder / hooks.predictions_name if out is None else _output_path(out, hooks.predictions_name)
        read = loaded.settings.sections["data"].values.get("path") if "data" in loaded.settings.sections else None
        # A table is never among a folder's images.
        is_read = read and path.resolve().is_relative_to(Path(read).resolve()) and path.suffix.lower() != ".csv"
        if out is not None and is_read and path.is_file():
            raise InputError(f"--out: {display_path(path)} is among the data that is to be read. Give another file.")
        writer = LambdaCallback(on_predict_batch_end=lambda _, __, outputs, *___: write(outputs))
        trainer = evaluation_trainer(loaded.settings, [*_callbacks(loaded, weights), writer], one_device=True)
        data = loaded.build_data("predict", trainer)
        make_parent(path)
        with (
            reporting_write_errors(path),
            hooks.writing_predictions(path) as write,
            loaded.settings.explaining(),
            running(trainer),
        ):
            trainer.predict(task, datamodule=data, return_predictions=False)
        echo(f"Wrote {display_path(path)}")
        return path


def _callbacks(loaded: LoadedModel, weights: Weights) -> list[Callback]:
    at_start: list[Any] = [_die_on_sigterm]
    if (saved := loaded.saved) is not None and not is_built_in(type(loaded.task)):
        # A user-defined module may make its layers only in ``setup`` or ``configure_model``.
        at_start.append(lambda _, module: saved.load_into(module, weights))
    starts = ("on_validation_start", "on_test_start", "on_predict_start")
    return [*(LambdaCallback(**dict.fromkeys(starts, hook)) for hook in at_start), EvaluationProgress()]


def _output_path(out: str, default_name: str) -> Path:
    path, suffix = absolute(out), Path(default_name).suffix
    if not suffix:  # the predictions are a folder
        return path
    if path.is_dir() or not path.suffix:
        return path / default_name
    if path.suffix.lower() != suffix:
        raise InputError(f"--out: {out} does not end in {suffix}. Give such a file, or a folder.")
    return path


def _record(loaded: LoadedModel, command: str, metrics: dict[str, float], seconds: float) -> None:
    checkpoint = {} if loaded.saved is None else loaded.saved.checkpoint
    data = loaded.settings.sections["data"].values if "data" in loaded.settings.sections else {}
    line = {
        "step": checkpoint.get("global_step", 0),
        "epoch": checkpoint.get("epoch", 0),
        "samples": checkpoint.get("callbacks", {}).get(Counters().state_key, {}).get("samples", 0),
        "seconds": round(seconds, 3),
        COMMAND: command,
        "weights": loaded.weights,
        "checkpoint": loaded.weights_path,
        "data": (data.get("test_path") if command == "test" else None) or data.get("val_path") or data.get("path"),
    }
    file = RunFolder(loaded.folder).metrics
    try:
        with reporting_write_errors(loaded.folder):
            loaded.folder.mkdir(parents=True, exist_ok=True)
        file.append(line | metrics)
    except RunFailed as error:
        warn(f"The figures were not recorded. {error}")
    else:
        echo(f"Appended to {display_path(file.path)}")


def _die_on_sigterm(*_: Any) -> None:
    """Lightning only notes the signal and evaluates on. There is nothing to save, so it may as well end the process."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
