"""The class behind each section of a config."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer

import lightning_tasks
from lightning_tasks import callbacks, datamodules
from lightning_tasks.api.options import Option
from lightning_tasks.runtime.errors import suggest
from lightning_tasks.runtime.wandb_log import WandbLog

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
_PACKAGE_OF = {
    **{name: lightning_tasks for name in lightning_tasks.__all__ if name.endswith("Task")},
    **dict.fromkeys(datamodules.__all__, datamodules),
    **{name: callbacks for name in callbacks.__all__ if name[0].isupper()},
}


def our_class(class_path: Any) -> type | None:
    """One of this package's public classes, by its short or full name. Nothing else is ever imported."""
    module, _, name = str(class_path).rpartition(".")
    if name in _PACKAGE_OF and module.partition(".")[0] in ("", "lightning_tasks"):
        return getattr(_PACKAGE_OF[name], name)
    return None


def path_of(cls: type) -> str:
    """The name under which a config stores a class; for ours the public one, which outlasts a move."""
    module = _PACKAGE_OF[cls.__name__].__name__ if our_class(cls.__name__) is cls else cls.__module__
    return f"{module}.{cls.__qualname__}"


def find_class(option: Option) -> type:
    """Import the class that an option names, looking in the working folder too."""
    module, _, name = option.text.rpartition(".")
    base, found = BASE_CLASSES[option.section], our_class(option.text)
    if found is None and module.partition(".")[0] in ("", "lightning_tasks"):
        fitting = [own for own, package in _PACKAGE_OF.items() if issubclass(getattr(package, own), base)]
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
