"""All that the runtime and the callbacks ask of a LightningModule or a DataModule besides what Lightning does.

Every member has a default. A user's class defines those that it wants, with or without deriving from these classes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from inspect import isfunction
from pathlib import Path
from types import MappingProxyType, MethodType
from typing import Any, ClassVar, Literal, cast

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_tasks.storage.headlines import format_table


@dataclass(frozen=True)
class Exportable:
    """A network that runs without this package once it is traced.

    Args:
        module: Takes the inputs in order, and returns one tensor or a tuple of them.
        inputs: Examples by name. Their first dimension is the batch, of at least two, and stays free in the export.
        outputs: The outputs' names.
        weights: The bare weights, under the names that the network's own state dict gives them.
        description: Plain values that a user of the export needs, such as class names and preprocessing.
        free_axes: For an input, the names of further dimensions that stay free.
        as_folder: If it can be a folder, this gives what goes into its model.safetensors, and its other files' texts.
    """

    module: nn.Module
    inputs: dict[str, Tensor]
    outputs: tuple[str, ...]
    weights: dict[str, Tensor]
    description: dict[str, Any]
    free_axes: dict[str, dict[int, str]] = field(default_factory=dict)
    as_folder: Callable[[], tuple["Exportable", dict[str, str]]] | None = None

    def axes(self, name: str) -> dict[int, str]:
        """Return an input's free dimensions, with their names."""
        return {0: "batch"} | self.free_axes.get(name, {})


class _SettingsHooks:
    """The hooks about settings, which are the arguments of the constructor."""

    fixed_settings: ClassVar[Sequence[str]] = ()  # under another value, a saved state means nothing
    neutral_settings: ClassVar[Sequence[str]] = ()  # another value makes no new experiment, and no new folder
    duration_settings: ClassVar[Sequence[str]] = ()  # they count steps, epochs or samples, and ``length`` scales them
    staged_settings: ClassVar[Sequence[str] | None] = None  # a stage may change these; None: any attribute

    def settings_changed(self) -> None:
        """Apply the settings that a stage has just changed: a new ``config``, or attributes and ``hparams`` entries."""

    def unused_settings(self, stage: str) -> Mapping[str, str]:
        """Return the settings that have no effect in this stage, each with the reason. Giving one of them is an error.

        It is asked after the data has been checked. A reason completes "has no effect, as ...".
        """
        return {}


class TaskHooks(_SettingsHooks):
    """What a LightningModule may offer."""

    schedule_settings: Sequence[str] = ()  # those of its own learning-rate schedule, which StagedLR replaces
    useful_threads: int | None = None  # the most CPU threads that make it faster
    initial_weights: str | None = None  # which weights it began from: live, averaged or pretrained
    initial_samples = 0  # what those had been trained on, from where the count continues
    weight_norm_baselines: Mapping[str, float] = MappingProxyType({})  # AdaptiveWeightDecay's aim, by parameter group
    headline_metrics: Sequence[str] | None = None  # to print and plot besides the loss; None: the first few
    share_metrics: Sequence[str] = ("acc", "accuracy", "top1", "top5")  # shares of the items, for their intervals
    score_intervals: Mapping[str, Sequence[float]] = MappingProxyType({})  # of the last evaluation, by metric's key
    loss_blowup_factor = math.inf  # a loss that stays at this many times its first value, or 1, has diverged
    next_command = "validate"  # what the end of a run suggests
    predictions_name = "predictions"  # in the run folder; without an extension it is a folder
    other_prediction_suffixes: Sequence[str] = ()  # the further extensions that ``--out`` may have

    def check_data(self, datamodule: Any, stage: str) -> None:
        """Before any work, raise if the module cannot use this DataModule, which is None for bare loaders."""

    def data_requirements(self) -> Any:
        """Return a frozen value that says what the weights need of the data, such as their classes or image size."""
        return None

    def adapt_to(self, spec: Any, stage: str) -> None:
        """Size the network to the data's description of itself, or raise if it cannot fit. It may be called again."""

    def better_monitor(self) -> tuple[str, Literal["min", "max"]] | None:
        """Return the metric and the mode that choose best.ckpt on this data, unless the user names one."""
        return None

    def check_ranks(self, world_size: int) -> None:
        """Raise if the module cannot train on this number of ranks."""

    def describe(self) -> str:
        """Return one line about the model, for the start of a run."""
        count = parameter_count(cast(nn.Module, self))
        return type(self).__name__ + (f", {count:,} parameters" if count else "")  # it may make them later

    def count_samples(self, batch: Any) -> int:
        """Count the samples in this rank's batch: by default its first array's rows, its first list's items, or 1."""
        return _first_dimension(batch) or _first_length(batch) or 1

    def after_optimizer_step(self) -> None:
        """React to a step that has been counted and, unlike in ``on_train_batch_end``, is not yet saved."""

    def take_results(self, entry: dict[str, Any]) -> None:
        """Receive a checkpoint's ``lightning_tasks`` entry, just before its weights are loaded for use."""

    def format_results(self, results: Mapping[str, float]) -> str:
        """Return the text that ``validate`` and ``test`` print."""
        return format_table(results)

    def draw_figures(self, datamodule: Any, folder: Path) -> list[Path]:
        """Write PNG files into the folder when a run ends, with its best weights and in evaluation mode."""
        return []

    def write_tables(self, datamodule: Any, stage: str, folder: Path) -> list[Path]:
        """Write files into the run folder after validate or test, and when a run ends, with its best weights."""
        return []

    def writing_predictions(self, path: Path) -> AbstractContextManager[Callable[[Any], None]]:
        """Yield a function that takes each result of ``predict_step``. By default they are saved as a list."""
        raise NotImplementedError

    def predict_held_out(self, batch: Any, batch_idx: int) -> Any:
        """Return the predictions for a fold's validation batch, to be written like those of ``predict_step``."""
        raise NotImplementedError

    def exportable(self) -> Exportable:
        """Return what ``export`` writes. By default that is ``forward``, traced with ``example_input_array``."""
        raise NotImplementedError


class DataModuleHooks(_SettingsHooks):
    """What a LightningDataModule may offer."""

    # Those that say how ``path`` is stored. If given, ``--from`` with another path drops them and evaluates all of it.
    settings_of_path: ClassVar[Sequence[str] | None] = None
    batch_size: Any = None  # per device, for learning rates and weight decays that follow it
    # True if the next batch may have to be waited for, as a stop in that wait must lose nothing. None if it never is.
    wants_checkpoint: bool | None = None

    def note_late_test_path(self) -> None:
        """Learn that ``test`` has a ``test_path`` which the run did not have, and so did not keep out of training."""

    def check_splits(self, stage: str) -> None:
        """Raise if the data that chooses a checkpoint is the training data or the test data."""

    def data_spec(self, stage: str, required: Any = None) -> Any:
        """Return a frozen description of the data, as it is served to a module with these ``data_requirements``."""
        return None

    def check_input(self, stage: str, world_size: int = 1) -> str | None:
        """Raise now what fit, validate, test or predict would raise later, and otherwise say what it will read."""
        return None


def task_hooks(module: object) -> TaskHooks:
    """Return any module's hooks, with the defaults for those that it lacks."""
    return module if isinstance(module, TaskHooks) else cast(TaskHooks, _WithDefaults(module, TaskHooks))


def data_hooks(data: object) -> DataModuleHooks:
    """Return the hooks of any DataModule, of a bare loader or of None, with the defaults for those that it lacks."""
    return data if isinstance(data, DataModuleHooks) else cast(DataModuleHooks, _WithDefaults(data, DataModuleHooks))


def connect(module: object, data: object, stage: str) -> None:
    """Check the data, have it describe itself, and give the module that description.

    Only frozen values pass between the two, and neither holds the other. The DataModule keeps the requirements, and
    serves its batches by them.
    """
    data_hooks(data).check_splits(stage)
    task_hooks(module).check_data(data, stage)
    spec = data_hooks(data).data_spec(stage, task_hooks(module).data_requirements())
    if spec is not None:
        task_hooks(module).adapt_to(spec, stage)


def is_default(hook: Callable[..., Any]) -> bool:
    """Whether a module has left this method as ``TaskHooks`` has it."""
    return isinstance(hook, MethodType) and hook.__func__ in vars(TaskHooks).values()


def parameter_count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if not is_lazy(weight))


@dataclass
class _WithDefaults:
    _target: object
    _defaults: type

    def __getattr__(self, name: str) -> Any:
        default = getattr(self._defaults, name)
        defined = getattr(self._target, name, default)
        # A plain attribute of the user's may happen to have a method's name.
        is_lacking = isfunction(default) and (defined is default or not callable(defined))
        return MethodType(default, self if self._target is None else self._target) if is_lacking else defined


def _first_dimension(batch: Any) -> int:
    if shape := getattr(batch, "shape", None):
        return int(shape[0])
    return next((size for part in _parts(batch) if (size := _first_dimension(part))), 0)


def _first_length(batch: Any) -> int:
    if isinstance(batch, list | tuple) and batch and not _parts(batch[0]):
        return len(batch)
    return next((size for part in _parts(batch) if (size := _first_length(part))), 0)


def _parts(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return batch.values()
    return batch if isinstance(batch, list | tuple) else getattr(batch, "__dict__", {}).values()
