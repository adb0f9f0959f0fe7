"""Reading weights from sota_imagenet's checkpoint, a bare state dict, or one of our checkpoints or exports."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tasks.components.state_dicts import SavedNetwork, load_strictly, open_weights, with_prefix
from lightning_tasks.core.errors import InputError
from lightning_tasks.datamodules.vision.spec import VisionSpec
from lightning_tasks.storage.checkpoint_format import ENTRY, Weights
from lightning_tasks.storage.migrations import upgrade_export
from lightning_tasks.vision.network import head_layers, output_width, replace_head

_ORIGINAL_HEAD = "last_linear."
_CHOICES = ("thresholds", "temperature")


@dataclass(frozen=True)
class SavedClassifier(SavedNetwork):
    """A classifier's weights from a file. Only our checkpoints and exports have ``settings`` and a ``spec``."""

    spec: VisionSpec | None = None
    criterion: dict[str, Tensor] = field(default_factory=dict)
    choices: dict[str, Tensor] = field(default_factory=dict)  # the thresholds and the temperature, as validation chose

    def load_into(self, network: nn.Module, name: str) -> None:
        """Give the network a head as wide as the file's, and then all of the file's weights."""
        weights, heads = self.network, list(head_layers(network))
        if heads and not any(key.startswith(_ORIGINAL_HEAD) for key in network.state_dict()):
            weights = {
                f"{heads[0]}.{key.removeprefix(_ORIGINAL_HEAD)}" if key.startswith(_ORIGINAL_HEAD) else key: value
                for key, value in weights.items()
            }
        if (width := output_width(network, weights)) and width != output_width(network):
            replace_head(network, width)
        remedy = "Give the model that it was trained with, as model.name or model.network."
        load_strictly(network, weights, self.path, name, remedy)


def read_saved_classifier(path: Path, weights: Weights) -> SavedClassifier:
    """Read the classifier in one of our checkpoints or exports, in sota_imagenet's checkpoint, or in a state dict."""
    file = open_weights(
        in_folder if (in_folder := path / "model.safetensors").is_file() else path, "VisionTask", weights
    )
    if file.kind == "checkpoint":
        saved, trained_on = file.saved_network(()), VisionSpec(**file.settings["spec"])
        found = SavedClassifier(file.path, saved.network, file.settings, saved.weights_name, saved.optimizer)
        validation = file.content[ENTRY].get("vision", {}).get("last_validation", {})
        choices = {key: validation[key] for key in _CHOICES if key in validation}
        return replace(found, spec=trained_on, criterion=with_prefix(file.state, "criterion."), choices=choices)
    if (state := file.foreign_state("state_dict", "model")) is None:
        raise InputError(f"{path}: holds no image classifier. Give a state dict, or a checkpoint of a vision run.")
    optimizer, settings, spec = file.content.get("optimizer"), dict[str, Any](), None
    with suppress(KeyError, TypeError, ZeroDivisionError):  # only an export has a description
        settings, spec = _exported_settings(upgrade_export(file.settings))
    optimizer = optimizer if isinstance(optimizer, dict) else None
    criterion = with_prefix(state, "criterion.") if "criterion" in settings else {}
    network = {key: value for key, value in state.items() if not (criterion and key.startswith("criterion."))}
    choices = {key: torch.tensor(file.settings[key]) for key in _CHOICES if key in file.settings}
    return SavedClassifier(
        file.path, network, settings, optimizer=optimizer, spec=spec, criterion=criterion, choices=choices
    )


def _exported_settings(description: dict[str, Any]) -> tuple[dict[str, Any], VisionSpec]:
    """Return the task's settings and its spec, from the description that ``export`` wrote beside the weights."""
    steps = description["preprocessing"]
    settings = {
        "name": description["model"],
        "network_args": description["network_args"],
        "weight_standardization": False,  # the export has applied it
        "mean": steps["mean"],
        "std": steps["std"],
    }
    settings |= {key: description[key] for key in ("criterion", "criterion_args") if key in description}
    crop = {"image_size": steps["center_crop"], "crop_fraction": steps["center_crop"] / steps["resize_shorter_side"]}
    return settings, VisionSpec(
        **{key: description[key] for key in ("classes", "decoding", "numbered_classes")},
        num_classes=len(description["classes"]),
        multi_label="thresholds" in description,
        preprocessing=crop | {key: steps[key] for key in ("interpolation", "crop_mode", "aspect", "fill")},
    )
