"""A classifier as ``export`` writes it: its logits, its description, and the config.json of timm's folder."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tasks.core.errors import InputError
from lightning_tasks.datamodules.vision.preprocessing import Normalize, Preprocessing
from lightning_tasks.runtime.hooks import Exportable
from lightning_tasks.vision import surgery
from lightning_tasks.vision.classifier import Classifier
from lightning_tasks.vision.losses import BinaryCrossEntropy, Criterion, CrossEntropy

_ABOUT_LAYERS = ("fixed_input_size", "first_conv", "classifier", "license")


def exportable_of(classifier: Classifier, thresholds: Tensor | None) -> Exportable:
    preprocessing = classifier.preprocessing or Preprocessing()
    size, channels = preprocessing.image_size, len(classifier.normalize.mean)
    weights = surgery.plain_weights(classifier.network) | classifier.criterion.state_dict(prefix="criterion.")
    description = {
        "model": classifier.name,
        "network_args": classifier.config.network_args or {},
        "classes": classifier.class_names(),
        "probabilities": "sigmoid" if isinstance(classifier.criterion, BinaryCrossEntropy) else "softmax",
        "preprocessing": {
            "channels": "RGB" if channels == 3 else "grey",
            "resize_shorter_side": preprocessing.resize,
            "interpolation": preprocessing.interpolation,
            "center_crop": size,
            "divide_by": 255,
            "mean": classifier.normalize.mean,
            "std": classifier.normalize.std,
        },
    }
    description |= {} if thresholds is None else {"thresholds": thresholds.tolist()}
    description |= {} if classifier.config.decoding is None else {"decoding": classifier.config.decoding}
    known = classifier.config.network_args or {}, classifier.class_names(), preprocessing, classifier.normalize
    for_timm = partial(_timm_config, classifier.network, classifier.criterion, *known)
    module = _Logits(classifier.network, classifier.criterion).to(memory_format=torch.contiguous_format)
    return Exportable(
        module,
        {"images": torch.zeros(2, channels, size, size)},
        ("logits",),
        weights,
        description,
        folder_config=for_timm,
    )


class _Logits(nn.Module):
    def __init__(self, network: nn.Module, criterion: Criterion) -> None:
        super().__init__()
        self.network, self.criterion = network, criterion

    def forward(self, images: Tensor) -> Tensor:
        return self.criterion.logits(self.network(images))


def _timm_config(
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
