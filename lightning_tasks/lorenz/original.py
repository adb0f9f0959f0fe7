"""Weights from a file: FourDVar-Lorenz96's .pth, a bare state dict, or our own checkpoint."""

from collections.abc import Mapping
from pathlib import Path

from lightning_tasks.components.state_dicts import (
    SavedNetwork,
    export_description,
    is_state_dict,
    own_network,
    read_weights_file,
    without_wrappers,
)
from lightning_tasks.core.errors import InputError
from lightning_tasks.lorenz.network import NETWORKS
from lightning_tasks.storage.checkpoint_format import Weights

ARCHITECTURE = ("name", "network_args", "mean", "std", "system", "layout")


def read_saved_surrogate(path: Path, weights: Weights) -> SavedNetwork:
    checkpoint = read_weights_file(path, weights)
    if own := own_network(checkpoint, "LorenzTask", weights, path, ARCHITECTURE):
        return own
    state = checkpoint.get("net", checkpoint)
    if not is_state_dict(state):
        raise InputError(f"{path}: holds no surrogate. Give the original's .pth file, or a Lorenz run's checkpoint.")
    state = without_wrappers(state)
    passes = len({key.split(".")[1] for key in state if key.startswith("block12.")})
    settings = {"name": "unet", "network_args": {"passes": passes}} if passes else {}
    # The file that assimilation writes its updated weights to.
    told = checkpoint.get("settings") if "net" in checkpoint else None
    settings |= {key: told[key] for key in ARCHITECTURE if key in told} if isinstance(told, Mapping) else {}
    if exported := export_description(path, "LorenzTask"):
        settings |= {key: exported[key] for key in ARCHITECTURE if key in exported}
        settings |= {"name": exported["network"]} if exported.get("network") in NETWORKS else {}
    return SavedNetwork(path, state, settings, optimizer=checkpoint.get("opt"), scheduler=checkpoint.get("sch"))
