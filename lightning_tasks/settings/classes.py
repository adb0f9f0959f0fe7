"""The class behind each section of a config."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from lightning_tasks import callbacks
from lightning_tasks.core.errors import suggest
from lightning_tasks.loggers.wandb_log import WandbLog
from lightning_tasks.settings.options import Option

_WORKLOADS = ("Go", "Handwriting", "Lorenz", "Memory", "Vision")
# A section's class_path may name any subclass of these.
BASE_CLASSES: dict[str, type] = {
    "model": LightningModule,
    "data": LightningDataModule,
    "trainer": Trainer,
    "staged_lr": callbacks.StagedLR,
    "adaptive_weight_decay": callbacks.AdaptiveWeightDecay,
    "brenorm": callbacks.BatchRenormSchedule,
    "lookahead": callbacks.Lookahead,
    "swa": callbacks.SWASnapshots,
    "ema": callbacks.EMA,
    "checkpoint": callbacks.SafeCheckpoint,
    "logger": WandbLog,
}
# By public paths, which outlast a move, and import a workload only when it is named.
_PACKAGE_OF = {
    **{f"{name}Task": "lightning_tasks" for name in _WORKLOADS},
    **{f"{name}DataModule": "lightning_tasks.datamodules" for name in _WORKLOADS},
    **{name: callbacks.__name__ for name in callbacks.__all__ if name[0].isupper()},
}


def our_class(class_path: Any) -> type | None:
    """One of this package's public classes, by its short or full name. Nothing else is ever imported."""
    module, _, name = str(class_path).rpartition(".")
    if name in _PACKAGE_OF and module.partition(".")[0] in ("", "lightning_tasks"):
        return getattr(import_module(_PACKAGE_OF[name]), name)
    return None


def path_of(cls: type) -> str:
    """The name under which a config stores a class; for ours the public one, which outlasts a move."""
    module = _PACKAGE_OF[cls.__name__] if our_class(cls.__name__) is cls else cls.__module__
    return f"{module}.{cls.__qualname__}"


def find_class(option: Option) -> type:
    """Import the class that an option names, looking in the working folder too."""
    module, _, name = option.text.rpartition(".")
    base, found = BASE_CLASSES[option.section], our_class(option.text)
    if found is None and module.partition(".")[0] in ("", "lightning_tasks"):
        fitting = [own for own in _PACKAGE_OF if issubclass(our_class(own) or object, base)]
        hint = suggest(name, fitting) if fitting else "Give its settings as keys below it."
        raise option.error(f"unknown class {option.text!r}. {hint} For a class of your own, give module.Class.")
    if found is None:
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            found = getattr(import_module(module), name)
        except (ImportError, AttributeError) as error:
            raise option.error(f"cannot import {option.text} ({error}). Check the name and PYTHONPATH.") from error
    if not isinstance(found, type) or not issubclass(found, base):
        raise option.error(f"{option.text} is no {base.__name__}. Name a class that is.")
    return found
