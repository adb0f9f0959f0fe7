"""The class behind each section of a config."""

import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import ReduceLROnPlateau
from torch import optim

from lightning_tasks import callbacks
from lightning_tasks.core.errors import suggest
from lightning_tasks.loggers.wandb_log import WandbLog
from lightning_tasks.settings.options import OPTIMIZER_SECTIONS, Option

_WORKLOADS = ("Go", "Handwriting", "Lorenz", "Memory", "Vision")
# A section's class_path may name any subclass of these.
BASE_CLASSES: dict[str, type] = {
    "model": LightningModule,
    "data": LightningDataModule,
    "trainer": Trainer,
    "optimizer": optim.Optimizer,
    "lr_scheduler": optim.lr_scheduler.LRScheduler,
    "staged_lr": callbacks.StagedLR,
    "adaptive_weight_decay": callbacks.AdaptiveWeightDecay,
    "brenorm": callbacks.BatchRenormSchedule,
    "lookahead": callbacks.Lookahead,
    "swa": callbacks.SWASnapshots,
    "ema": callbacks.EMA,
    "checkpoint": callbacks.SafeCheckpoint,
    "logger": WandbLog,
}
NEEDING_A_CLASS = ("model", "data", *OPTIMIZER_SECTIONS)
# By public paths, which outlast a move, and import a workload only when it is named.
_PACKAGE_OF = {
    **{f"{name}Task": "lightning_tasks" for name in (*_WORKLOADS, "DistilledMemory", "ObservedLorenz")},
    **{f"{name}DataModule": "lightning_tasks.datamodules" for name in (*_WORKLOADS, "ObservedLorenz")},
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
    fitting: list[str] = []
    if not module and option.section in OPTIMIZER_SECTIONS:
        known = {**vars(optim), **vars(optim.lr_scheduler)}
        fitting = [own for own, cls in known.items() if isinstance(cls, type) and base in cls.__mro__[1:]]
        found = known[name] if name in fitting else None
    if found is None and module.partition(".")[0] in ("", "lightning_tasks"):
        fitting = fitting or [own for own in _PACKAGE_OF if issubclass(our_class(own) or object, base)]
        hint = suggest(name, fitting) if fitting else "Give its settings as keys below it."
        raise option.error(f"unknown class {option.text!r}. {hint} For a class of your own, give module.Class.")
    if found is None:
        search_working_folder()
        try:
            found = getattr(import_module(module), name)
        except (ImportError, AttributeError) as error:
            raise option.error(f"cannot import {option.text} ({error}). {import_remedy(option.text)}") from error
    if isinstance(found, type) and any(own.__module__.startswith("pytorch_lightning") for own in found.__mro__):
        raise option.error(f"{option.text} is built on pytorch_lightning. Import from lightning.pytorch in its place.")
    if not isinstance(found, type) or not issubclass(found, base):
        raise option.error(f"{option.text} is no {base.__name__}. Name a class that is.")
    # Only LightningCLI's has a monitor.
    return ReduceLROnPlateau if found is optim.lr_scheduler.ReduceLROnPlateau else found


def search_working_folder() -> None:
    """For the user's classes, as ``python main.py`` does."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def import_remedy(class_path: str) -> str:
    if "__main__" in class_path:
        return "__main__ was the script that saved this config. For main.py, add --model main.CLASS."
    return "Check the name and PYTHONPATH."


def in_users_script(options: Sequence[Option]) -> list[Option]:
    """LightningCLI saves a script's classes as ``__main__.CLASS``. The model's class then tells which script it was."""
    named = [option.text for option in options if option.key.removesuffix(".class_path") == "model"]
    script = named[-1].rpartition(".")[0] if named else ""

    def moved(found: re.Match[str]) -> str:
        return found[0] if not script or found[1] in vars(sys.modules["__main__"]) else f"{script}.{found[1]}"

    return [replace(o, text=re.sub(r"(?<![\w/])__main__\.(\w+)", moved, o.text)) if o.file else o for o in options]
