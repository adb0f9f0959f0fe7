"""The surrogate, the data and the folder that a ``lorenz`` command is about."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_tasks.api.loaded_model import load_named_model
from lightning_tasks.api.preflight import refuse_unused
from lightning_tasks.core.console import display_path, echo
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.core.files import PathLike, absolute, make_parent, reporting_write_errors
from lightning_tasks.core.local_copies import readable
from lightning_tasks.datamodules.lorenz.module import LorenzDataModule
from lightning_tasks.lorenz.task import LorenzTask
from lightning_tasks.settings.options import ConfigSources, flat
from lightning_tasks.settings.settings import Settings
from lightning_tasks.storage.checkpoint_format import Weights
from lightning_tasks.storage.results import refuse_overwriting, writing_results

MOST_LISTED_VARIABLES = 12  # more are scored together
_FINDING_THE_RUN = ("name", "ckpt_path", "seed_everything", "trainer.default_root_dir")


@dataclass(frozen=True)
class Source:
    """A frozen copy of a surrogate, or None for the equations, with its data and its run's folder."""

    task: LorenzTask | None
    data: LorenzDataModule
    settings: Settings
    folder: Path | None = None


class InRun(str):
    """An ``out`` that names a folder in the run's folder, or in the working folder for a model without a run."""


def find_source(
    source: PathLike | nn.Module | None, weights: Weights, overrides: Mapping[str, Any] | None, command: str
) -> Source:
    """Return the surrogate and the data that ``command`` works on, and raise for overrides that have no effect."""
    if source is None or isinstance(source, nn.Module):
        task: Any = source if source is None or isinstance(source, LorenzTask) else LorenzTask(network=source)
        if weights != "auto":
            raise SettingError("weights", "chooses among those of a run or a file, and none is given. Leave it out.")
        settings = _settings_of(task, overrides)
        found = Source(None if task is None else _frozen_copy(task), settings.build("data"), settings)
        of_model = dict.fromkeys((key for key in overrides or {} if key.startswith("model.")), "no model is built")
        _refuse_unused_overrides(found, overrides, command, of_model, {})
        return found
    loaded = load_named_model(source, "lorenz.yaml", weights, overrides)
    task, settings = loaded.task, loaded.settings
    if isinstance(task, LorenzTask) and loaded.weights_path == str(readable(source)) and loaded.saved is None:
        settings = _settings_of(task, overrides)
    data = settings.build("data") if isinstance(task, LorenzTask) else None
    if not isinstance(task, LorenzTask) or not isinstance(data, LorenzDataModule):
        raise InputError(f"{source}: is a run of {type(data or task).__name__}. Give one of lorenz.yaml.")
    found = Source(_frozen_copy(task), data, settings, loaded.folder if loaded.saved else None)
    of_model = {f"model.{key}": why for key, why in task.unused_settings(command).items()}
    _refuse_unused_overrides(found, overrides, command, of_model, loaded.saved.settings if loaded.saved else {})
    return found


def _refuse_unused_overrides(
    found: Source, overrides: Mapping[str, Any] | None, command: str, unused: dict[str, str], stored: Mapping[str, Any]
) -> None:
    if not overrides:
        return
    with found.settings.explaining("data"):
        unused = unused | {f"data.{key}": why for key, why in found.data.unused_settings(command).items()}
    for key in flat(found.settings.config()):
        if key.partition(".")[0] not in ("model", "data") and key not in _FINDING_THE_RUN:
            unused[key] = f"lorenz {command} runs no Trainer"
    refuse_unused(found.settings, {key: why for key, why in unused.items() if key in overrides}, stored)


def _settings_of(task: LorenzTask | None, overrides: Mapping[str, Any] | None) -> Settings:
    """Return settings for weights without a config, with the system that they record having been trained on."""
    system = {} if task is None else task.spec.system or {}
    recorded = [(f"data.{'ensemble_seed' if key == 'seed' else key}", value) for key, value in system.items()]
    return Settings(ConfigSources.of(["lorenz.yaml"], [*recorded, *(overrides or {}).items()]).options)


class Output:
    """The folder for a job's files, whose ``names`` are checked before the work begins."""

    def __init__(self, out: PathLike, run: Path | None, names: Sequence[str]) -> None:
        self._in_run, self._names = isinstance(out, InRun) and run is not None, names
        self.folder = run / out if run and self._in_run else absolute(out)
        make_parent(self.folder / "file")
        if not self._in_run:
            refuse_overwriting(self.folder, names)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a folder whose files become the results, and then print their names."""
        with writing_results(self.folder, self._names, in_run=self._in_run) as staging:
            with reporting_write_errors(self.folder):
                yield staging
            written = [display_path(self.folder / name) for name in self._names if (staging / name).exists()]
        echo(f"Wrote {', '.join(written)}")


def _frozen_copy(task: LorenzTask) -> LorenzTask:
    """Return a copy of a task on the CPU, in evaluation mode and without gradients."""
    network = copy.deepcopy(task.network).cpu()
    twin = LorenzTask(network=network, spec=task.spec)
    twin.config, twin.spec = twin.config.changed(name=task.config.name), task.spec  # the copy keeps its architecture
    twin.model_error = copy.deepcopy(task.model_error)
    is_double = any(weight.dtype == torch.float64 for weight in network.parameters())
    return (twin.double() if is_double else twin.float()).cpu().eval().requires_grad_(False)
