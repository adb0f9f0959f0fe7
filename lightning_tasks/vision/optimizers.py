"""Finding an optimiser by name, and dividing the parameters into its groups."""

import inspect
from collections.abc import Collection, Mapping
from importlib import import_module
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_tasks.components.muon import MuonAdamW
from lightning_tasks.core.config import OptimizerFactory
from lightning_tasks.core.errors import SettingError, suggest
from lightning_tasks.vision.config import VisionConfig
from lightning_tasks.vision.network import head_layers

MUON_ADAMW = "muon_adamw"
_UNMET_NEEDS = {"SparseAdam": "takes only sparse gradients", "Adahessian": "needs second derivatives"}


def find_optimizer(name: str | OptimizerFactory) -> OptimizerFactory:
    """Return an optimiser's class by its name in torch.optim or timm, in any letter case, or by its import path."""
    if not isinstance(name, str):
        return name
    factory = _imported_optimizer(name) if "." in name else _named_optimizer(name)
    if need := _UNMET_NEEDS.get(getattr(factory, "__name__", "")):
        raise SettingError("optimizer", f"{name} {need}. Give adam or another.")
    return factory


def _imported_optimizer(name: str) -> OptimizerFactory:
    module, _, attribute = name.rpartition(".")
    try:
        return getattr(import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingError("optimizer", f"cannot import {name} ({error}). Check the name and PYTHONPATH.") from error


def _named_optimizer(name: str) -> OptimizerFactory:
    by_name = {
        key.lower(): cls for key, cls in vars(torch.optim).items() if isinstance(cls, type) and cls is not Optimizer
    }
    by_name |= {MUON_ADAMW: MuonAdamW}
    if name.lower() in by_name:
        return by_name[name.lower()]
    import timm.optim

    known: Any = timm.optim.list_optimizers()
    if name.lower() not in known:
        nearest = suggest(name, [*by_name, *known])
        hint = nearest if nearest.endswith("?") else "Give one of torch.optim or of timm.optim.list_optimizers()."
        raise SettingError("optimizer", f"no optimiser is called {name}. {hint}")
    try:
        return timm.optim.get_optimizer_class(name.lower())
    except (AssertionError, ImportError) as error:  # those of APEX and bitsandbytes
        raise SettingError("optimizer", f"{name} cannot be used here ({error}). Give adam or another.") from error


def has_argument(config: VisionConfig, setting: str) -> bool:
    """Return whether the configured optimiser takes an argument such as momentum or weight_decay."""
    accepted = inspect.signature(find_optimizer(config.optimizer)).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    return setting in accepted or (takes_any and setting != "momentum")


def create_optimizer(config: VisionConfig, groups: list[dict[str, Any]]) -> Optimizer:
    """Build the configured optimiser, with those of lr, momentum and weight_decay that it takes."""
    factory, extra = find_optimizer(config.optimizer), config.optimizer_args or {}
    settings = {"lr": config.lr, "momentum": config.momentum, "weight_decay": config.weight_decay}
    arguments = {key: value for key, value in settings.items() if has_argument(config, key)}
    # On a CPU torch would otherwise update the tensors one by one.
    faster = {"foreach": True} if factory in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW) else {}
    try:
        return factory(groups, **arguments | ({} if extra.get("fused") else faster) | dict(extra))
    except (TypeError, ValueError) as error:
        raise SettingError("optimizer_args", f"the optimiser cannot be built ({error}). Correct them.") from error


def parameter_groups(
    config: VisionConfig, weights: Mapping[str, nn.Parameter], head: Collection[str], of_criterion: list[nn.Parameter]
) -> list[dict[str, Any]]:
    """Return the groups decay and no_decay, and the same two for a backbone that has its own learning rate."""
    groups: dict[str, list[nn.Parameter]] = {
        prefix + kind: [] for prefix in ("", "backbone_") for kind in ("decay", "no_decay")
    }
    for name, weight in weights.items():
        is_exempt = config.filter_from_wd is not None and (
            weight.dim() <= 1 or name.endswith(".bias") or any(part in name for part in config.filter_from_wd)
        )
        prefix = "backbone_" if config.backbone_lr_scale != 1 and name not in head else ""
        groups[prefix + ("no_decay" if is_exempt else "decay")].append(weight)
    groups["decay"] += of_criterion
    return [
        {"name": name, "params": members}
        | ({"weight_decay": 0.0} if name.endswith("no_decay") else {})
        | ({"lr": config.lr * config.backbone_lr_scale} if name.startswith("backbone") else {})
        for name, members in groups.items()
        if members
    ]


def decayed_by_layer(groups: list[dict[str, Any]], network: nn.Module, lr: float, decay: float) -> list[dict[str, Any]]:
    """Split each group by timm's layers, and give each layer ``decay`` times the learning rate of the one above."""
    from timm.models import group_parameters

    if not hasattr(network, "group_matcher"):
        raise SettingError("layer_decay", "needs one of timm's models, which name their layers. Use backbone_lr_scale.")
    model: Any = network
    layers: Any = group_parameters(network, model.group_matcher(), reverse=True)
    top = max(layers.values())
    depths = {weight: top - layers.get(name, top) for name, weight in network.named_parameters()}
    return [
        group
        | {
            "name": f"{group['name']}_{depth}" if depth else group["name"],
            "params": members,
            "lr": group.get("lr", lr) * decay**depth,
        }
        for depth in range(top + 1)
        for group in groups
        if (members := [weight for weight in group["params"] if depths.get(weight, 0) == depth])
    ]


def split_for_muon(groups: list[dict[str, Any]], network: nn.Module) -> list[dict[str, Any]]:
    """Split each group so that Muon gets the matrices between the first layer and the head, and AdamW the rest."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    heads = list(head_layers(network).values())
    inner = [layer for layer in layers[1:] if not any(layer is head for head in heads)]
    # A standardised convolution keeps its weight one level down.
    hidden = {weight for layer in inner for weight in layer.parameters() if weight.dim() > 1}
    return [
        group | {"name": f"{group['name']}_muon" if is_muon else group["name"], "params": members, "muon": is_muon}
        for group in groups
        for is_muon in (False, True)
        if (members := [weight for weight in group["params"] if (weight in hidden) == is_muon])
    ]
