"""The optimiser's parameter groups."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import nn

from lightning_tasks.core.errors import SettingError
from lightning_tasks.vision.network import head_layers


def is_decayed(name: str, weight: nn.Parameter, filter_from_wd: Sequence[str] | None) -> bool:
    """Any list, even an empty one, exempts vectors, biases and the names that contain one of its entries."""
    if filter_from_wd is None:
        return True
    return not (weight.dim() <= 1 or name.endswith(".bias") or any(part in name for part in filter_from_wd))


def parameter_groups(
    weights: Mapping[str, nn.Parameter],
    criterion_weights: Sequence[nn.Parameter],
    filter_from_wd: Sequence[str] | None,
    backbone: Collection[str],
    backbone_lr: float,
) -> list[dict[str, Any]]:
    """The groups decay and no_decay, then the same two for the names in ``backbone``. Empty ones are left out."""
    groups: dict[str, list[nn.Parameter]] = {
        prefix + kind: [] for prefix in ("", "backbone_") for kind in ("decay", "no_decay")
    }
    for name, weight in weights.items():
        kind = "decay" if is_decayed(name, weight, filter_from_wd) else "no_decay"
        groups[f"backbone_{kind}" if name in backbone else kind].append(weight)
    groups["decay"] += criterion_weights
    return [
        {"name": name, "params": members}
        | ({"weight_decay": 0.0} if name.endswith("no_decay") else {})
        | ({"lr": backbone_lr} if name.startswith("backbone") else {})
        for name, members in groups.items()
        if members
    ]


def decayed_by_layer(groups: list[dict[str, Any]], network: nn.Module, lr: float, decay: float) -> list[dict[str, Any]]:
    """Each group split by timm's layers, from the head down, each with ``decay`` times the rate of the one above."""
    from timm.models import group_parameters

    if not hasattr(network, "group_matcher"):
        raise SettingError("layer_decay", "needs one of timm's models, which name their layers. Use backbone_lr_scale.")
    own: Any = network
    layers: Any = group_parameters(network, own.group_matcher(), reverse=True)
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
    """Muon takes the matrices and convolutions between the first layer and the head, and AdamW all else."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    heads = list(head_layers(network).values())
    inner = [layer for layer in layers[1:] if not any(layer is head for head in heads)]
    # A standardised convolution keeps its weight one level down.
    hidden = {weight for layer in inner for weight in layer.parameters() if weight.dim() > 1}
    return [
        group | {"name": group["name"] + "_muon" * is_muon, "params": members, "muon": is_muon}
        for group in groups
        for is_muon in (False, True)
        if (members := [weight for weight in group["params"] if (weight in hidden) == is_muon])
    ]
