"""Building a section's object as LightningCLI would, and explaining what a class has to say about its settings."""

import traceback
from collections.abc import Mapping
from functools import partial
from os import PathLike
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.parsing import is_picklable
from lightning_utilities.core.apply_func import apply_to_collection
from torch import nn, optim

from lightning_tasks.core.console import display_path
from lightning_tasks.core.errors import InputError, suggest
from lightning_tasks.core.privacy import Secrets
from lightning_tasks.loggers.metrics_log import INSTANTIATOR
from lightning_tasks.runtime import internals
from lightning_tasks.runtime.schedulers import PAST_ONE_CYCLE
from lightning_tasks.settings.section import Section
from lightning_tasks.storage.checkpoint_format import plain_arguments


def build(sections: Mapping[str, Section], name: str, secrets: Secrets, overrides: Mapping[str, Any]) -> Any:
    """Call a section's constructor. A user's module also gets the config's optimiser, and hyperparameters that load."""
    section = sections[name]
    built = section.cls(**section.arguments() | dict(overrides))
    if name in ("model", "data") and not section.is_ours:
        _describe_injected(built, section)
        if logged := internals.logged_hyperparameters(built):
            internals.log_hyperparameters_as(built, secrets.masked(dict(logged)))
    if name == "model" and "optimizer" in sections:
        factories: list[Any] = [
            partial(_built, key, sections[key].cls, **sections[key].arguments()) if key in sections else None
            for key in ("optimizer", "lr_scheduler")
        ]
        # Unlike a bound method, a partial lets the module be pickled and copied.
        vars(built)["configure_optimizers"] = partial(_configure_optimizers, built, *factories)
    return built


def as_input_error(error: Exception, section: Section | None, name: str | None) -> InputError | None:
    """Return the error to show if this one comes of a bad setting, judging by the object that raised it.

    ``name`` is that of the section that was being built, and None during training.
    """
    frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
    raiser, message = frame.f_locals.get("self"), " ".join(str(error).split())
    if isinstance(raiser, optim.SparseAdam) and isinstance(error, RuntimeError):
        return InputError("optimizer: SparseAdam takes only sparse gradients. Give Adam.")
    if isinstance(raiser, EarlyStopping) and isinstance(error, RuntimeError):
        nearest = suggest(raiser.monitor, frame.f_locals.get("logs", ()))
        return InputError(f"trainer.callbacks: EarlyStopping's {raiser.monitor} is not logged. {nearest}")
    if not isinstance(error, MisconfigurationException | ValueError):
        return None
    if isinstance(raiser, optim.lr_scheduler.OneCycleLR):
        return InputError(PAST_ONE_CYCLE.format(raiser.total_steps))
    if isinstance(raiser, nn.SyncBatchNorm) or message.startswith("SyncBatchNorm"):
        return InputError("trainer.sync_batchnorm: works only on GPUs. Leave it out.")
    # During training, a ValueError is bad input only if it is one of Lightning's.
    is_lightnings = frame.f_globals.get("__name__", "").startswith("lightning.")
    if name is None and not isinstance(error, MisconfigurationException) and not is_lightnings:
        return None
    if name in ("model", "data") and section is not None and not section.is_built_in:  # it may be a bug in that class
        message += f" (in {display_path(frame.f_code.co_filename)}, line {line})"
    return InputError(f"{name or 'trainer'}: {message}")


def _describe_injected(owner: LightningModule | LightningDataModule, section: Section) -> None:
    """Have the objects among its hyperparameters logged and saved as the config gave them, so that they load safely."""
    plain, given = plain_arguments(owner.hparams), {option.argument for option in section.options}
    injected = {name: section.values[name] for name in owner.hparams if name not in plain and name in given}
    paths: list[PathLike[str]] = []  # which are saved as text
    apply_to_collection({name: owner.hparams[name] for name in plain}, PathLike, paths.append)
    if not injected and not paths:
        return
    for name, description in injected.items():
        if not isinstance(owner.hparams[name], nn.Module) and not is_picklable(owner.hparams[name]):
            owner.hparams[name] = description  # Lightning would drop it with a warning
    # Only with its class named does Lightning's instantiator pass on arguments that the signature does not have.
    named = {"_class_path": f"{section.cls.__module__}.{section.cls.__qualname__}"} if section.dict_kwargs else {}
    instantiator = {INSTANTIATOR: "lightning.pytorch.cli.instantiate_module"}
    internals.log_hyperparameters_as(owner, plain | injected | named | instantiator)


def _built(name: str, cls: type, first: Any, /, **arguments: Any) -> Any:
    """Build an optimiser or a scheduler, which happens only once ``fit`` has begun."""
    try:
        return cls(first, **arguments)
    except ValueError as error:
        raise InputError(f"{name}: {cls.__name__} cannot be built ({error}). Correct its settings.") from error


def _configure_optimizers(module: LightningModule, optimizer: partial[Any], scheduler: partial[Any] | None) -> Any:
    built = optimizer(module.parameters())
    return LightningCLI.configure_optimizers(module, built, None if scheduler is None else scheduler(built))
