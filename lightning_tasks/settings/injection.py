"""What LightningCLI does to a user's module besides calling its constructor."""

from functools import partial
from os import PathLike
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.utilities.parsing import is_picklable
from lightning_utilities.core.apply_func import apply_to_collection
from torch import nn

from lightning_tasks.loggers.metrics_log import INSTANTIATOR
from lightning_tasks.runtime import internals
from lightning_tasks.settings.section import Section
from lightning_tasks.storage.checkpoint_format import plain_arguments


def describe_injected(owner: LightningModule | LightningDataModule, section: Section) -> None:
    """Have the objects among its hyperparameters logged and saved as the config gave them, so that they load safely."""
    plain, given = plain_arguments(owner.hparams), {option.setting.partition(".")[2] for option in section.options}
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


def replace_optimizers(module: LightningModule, optimizer: partial[Any], scheduler: partial[Any] | None) -> None:
    """With those of the config's ``optimizer`` and ``lr_scheduler``. The module can still be pickled and copied."""
    vars(module)["configure_optimizers"] = partial(_configure_optimizers, module, optimizer, scheduler)


def _configure_optimizers(module: LightningModule, optimizer: partial[Any], scheduler: partial[Any] | None) -> Any:
    built = optimizer(module.parameters())
    return LightningCLI.configure_optimizers(module, built, None if scheduler is None else scheduler(built))
