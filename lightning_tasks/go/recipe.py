"""The numbers of KataGo's recipes, December 2024's for SGD and v1.17's for AdamW and Muon.

They are in the form that the optimiser and our callbacks take."""

import math
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from lightning_tasks.components.muon import MuonAdamW
from lightning_tasks.go.architecture import Architecture
from lightning_tasks.go.network import GoNetwork

PER_SAMPLE_LR = 3e-5
MOMENTUM = 0.9
OPTIMIZERS = ("sgd", "adamw", "muon")
GROUP_NAMES = ("normal", "normal_gamma", "output", "noreg", "output_noreg")
_WEIGHT_DECAY_BATCH_SIZE = 256
_ADAPTIVE_LR = 1.33 * PER_SAMPLE_LR
_INPUT_LAYERS = ("conv_spatial.", "linear_global.", "metadata_encoder.")


def parameter_groups(network: GoNetwork) -> dict[str, dict[str, nn.Parameter]]:
    """The parameters by group and name, in the order by which KataGo indexes its optimiser's state."""
    groups: dict[str, dict[str, nn.Parameter]] = {name: {} for name in GROUP_NAMES}
    for name, parameter in network.named_parameters():
        groups[_group_of(name)][name] = parameter
    return groups


def v117_parameter_groups(network: GoNetwork) -> dict[str, dict[str, nn.Parameter]]:
    """The same for KataGo v1.17, which has two more groups for the layers that read the inputs."""
    inputs = {name: weight for name, weight in network.named_parameters() if name.startswith(_INPUT_LAYERS)}
    return {
        "input": {name: weight for name, weight in inputs.items() if name.endswith(".weight")},
        "input_noreg": {name: weight for name, weight in inputs.items() if name.endswith(".bias")},
        **{
            key: {name: weight for name, weight in group.items() if name not in inputs}
            for key, group in parameter_groups(network).items()
        },
    }


def _group_of(name: str) -> str:
    *path, kind = name.split(".")
    if path[0] == "blocks":
        if path[-1] in ("conv1k", "conv1q"):
            return "output"
        return {"weight": "normal", "gamma": "normal_gamma", "beta": "noreg"}[kind]
    if path[-1] in ("conv_spatial", "linear_global", "linear_output_to_trunk"):
        return "normal"
    return "output" if kind in ("weight", "gamma") else "output_noreg"


def optimizer_groups(network: GoNetwork, global_batch_size: int) -> list[dict[str, Any]]:
    """Parameter groups for SGD at lr scale 1, each with the rule that ``AdaptiveWeightDecay`` is to apply to it.

    The loss is a sum over rows and the weight decay is coupled, so the weight decay grows with the batch.
    """
    fixed = {"decay_steered_by": None, "decay_lr_exponent": 0.0}
    steered = {"decay_steered_by": "normal", "decay_lr_exponent": 0.75}
    decays: dict[str, tuple[float, dict[str, Any]]] = {"output": (1e-6, fixed), "output_noreg": (1e-8, fixed)}
    if network.arch.norm_kind in ("fixup", "fixscale"):
        decays |= {"normal": (1e-6, fixed), "normal_gamma": (1e-6, fixed), "noreg": (1e-8, fixed)}
    else:
        decays |= {
            "normal": (0.00125, steered),
            "normal_gamma": (0.00125 / 8, steered),
            "noreg": (1e-6, {"decay_steered_by": None, "decay_lr_exponent": 0.75}),
        }
    return [
        {
            "name": name,
            "params": list(members.values()),
            "lr": PER_SAMPLE_LR * (0.5 if name.startswith("output") else 1.0),
            "weight_decay": decays[name][0] * global_batch_size / _WEIGHT_DECAY_BATCH_SIZE,
            **decays[name][1],
        }
        for name, members in parameter_groups(network).items()
        if members
    ]


def adaptive_groups(network: GoNetwork, optimizer: str, global_batch_size: int) -> list[dict[str, Any]]:
    """The same for AdamW or Muon. They ignore the gradient's size, so lr and weight decay follow the batch's root."""
    is_muon, root = optimizer == "muon", math.sqrt(global_batch_size / _WEIGHT_DECAY_BATCH_SIZE)
    # For each group: its weight decay, the group whose norm steers that, and the power with which it follows the lr.
    decays: dict[str, tuple[float, str | None, float]]
    if network.arch.norm_kind in ("fixup", "fixscale"):
        decays = dict.fromkeys(("normal", "input", "normal_gamma", "output"), (0.005, None, 0.0))
        decays |= dict.fromkeys(("noreg", "input_noreg", "output_noreg"), (1e-8, None, 0.0))
    else:
        power = 0.7 if is_muon else 0.75
        decays = {
            "normal": (0.02 if is_muon else 0.009, "normal", power),
            "input": (0.006, "input", power),
            "normal_gamma": (0.00225, "normal", power),
            "output": (0.004, None, 0.0),
            **dict.fromkeys(("noreg", "input_noreg"), (1e-6, None, 0.75)),
            "output_noreg": (1e-6, None, 0.0),
        }
    members, lrs = (
        v117_parameter_groups(network),
        {"normal": 2.0 if is_muon else 1.0, "output": 0.5, "output_noreg": 0.5},
    )
    return [
        {
            "name": name,
            "params": list(members[name].values()),
            "lr": _ADAPTIVE_LR * root * lrs.get(name, 1.0),
            "weight_decay": decay * root,
            "decay_steered_by": steerer,
            "decay_lr_exponent": power,
            **({"muon": name == "normal"} if is_muon else {}),
        }
        for name, (decay, steerer, power) in decays.items()
        if members[name]
    ]


def create_optimizer(
    network: GoNetwork, optimizer: str, global_batch_size: int, lr_factor: float = 1, muon_adam_lr_factor: float = 1
) -> Optimizer:
    """At lr scale 1. The first group is ``normal``. The factors are not for SGD."""
    if optimizer == "sgd":
        return SGD(optimizer_groups(network, global_batch_size), momentum=MOMENTUM, foreach=True)
    groups = adaptive_groups(network, optimizer, global_batch_size)
    for group in groups:
        group["lr"] *= lr_factor * (1 if group.get("muon", True) else muon_adam_lr_factor)
    if optimizer == "adamw":
        return AdamW(groups, foreach=True)
    return MuonAdamW(groups, _ADAPTIVE_LR, betas=(0.95, 0.995), eps=1e-6)


def gradient_cap(
    arch: Architecture, lr_scale: float, clip_scale: float, optimizer: str = "sgd", global_batch_size: int = 256
) -> float:
    """The largest gradient norm that is applied unclipped."""
    cap: float = 5500 if arch.normalises_blocks else 2500
    if optimizer != "sgd":
        cap = 11_000 * math.sqrt(global_batch_size / _WEIGHT_DECAY_BATCH_SIZE)
    return cap * clip_scale / math.sqrt(max(1e-7, lr_scale))


def warmup_phases(arch: Architecture) -> list[dict[str, Any]]:
    """KataGo's warm-up, for ``StagedLR(warmup=..., unit="sample")``."""
    if arch.normalises_blocks:
        return _steps(range(250_000, 2_000_001, 250_000), [1 / n for n in (20, 14, 10, 7, 5, 3, 2, 1.4, 1)])
    return _steps([1_000_000, 2_000_000, 4_000_000, 6_000_000], [1 / n for n in (5, 3, 2, 1.4, 1)])


def automatic_scale_phases() -> list[dict[str, Any]]:
    """KataGo's ``-lr-scale-auto``, for ``StagedLR(scale=..., unit="sample")``."""
    return _steps([millions * 1_000_000 for millions in (200, 400, 500, 550, 600)], [8, 4, 2, 1, 0.5, 0.25])


def _steps(ends: Sequence[int], factors: Sequence[float]) -> list[dict[str, Any]]:
    return [{"end": end, "factor": factor} for end, factor in zip([*ends, None], factors, strict=True)]
