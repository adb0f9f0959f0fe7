"""The config.json with which timm opens a folder of weights as ``local-dir:FOLDER``."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from lightning_tasks.core.errors import InputError
from lightning_tasks.datamodules.vision.preprocessing import Normalize, Preprocessing
from lightning_tasks.vision.losses import Criterion, CrossEntropy

_ABOUT_LAYERS = ("fixed_input_size", "first_conv", "classifier", "license")


def timm_config(
    network: nn.Module,
    criterion: Criterion,
    arguments: Mapping[str, Any],
    classes: Sequence[str],
    preprocessing: Preprocessing,
    normalize: Normalize,
) -> dict[str, Any]:
    config = getattr(network, "pretrained_cfg", None) or {}
    if "architecture" not in config:
        raise InputError(
            "--out: a folder is for timm's own models. Give a file that ends in .safetensors, .pt2 or .onnx."
        )
    if not isinstance(criterion, CrossEntropy) or criterion.temperature or criterion.normalize:
        raise InputError("--out: timm has no place for this run's criterion. Give a file that ends in .pt2 or .onnx.")
    size = preprocessing.image_size
    own = {
        "input_size": [len(normalize.mean), size, size],
        "interpolation": preprocessing.interpolation,
        # timm resizes to floor(size / crop_pct), which rounding must not leave a pixel short.
        "crop_pct": 1.0 if preprocessing.resize == size else size / (preprocessing.resize + 1e-3),
        "crop_mode": "center",
        "mean": normalize.mean,
        "std": normalize.std,
        "num_classes": len(classes),
    }
    return {
        "architecture": config["architecture"],
        "num_classes": len(classes),
        "label_names": list(classes),
        "model_args": {key: value for key, value in arguments.items() if key != "num_classes"},
        "pretrained_cfg": {key: config[key] for key in _ABOUT_LAYERS if key in config} | own,
    }
