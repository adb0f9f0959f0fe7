"""A classifier as ``export`` writes it: its logits, its description, and the config.json of timm's folder."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tasks.core.errors import InputError
from lightning_tasks.runtime.hooks import Exportable
from lightning_tasks.vision.classifier import Classifier
from lightning_tasks.vision.losses import BinaryCrossEntropy, Criterion, CrossEntropy
from lightning_tasks.vision.network import plain_weights

_ABOUT_LAYERS = ("fixed_input_size", "first_conv", "classifier", "license")


def exportable_of(classifier: Classifier, thresholds: Tensor | None, flip_average: bool) -> Exportable:
    """Return a classifier for export. With ``flip_average`` it averages each image with its mirror image."""
    preprocessing = classifier.preprocessing
    size, channels = preprocessing.image_size, len(classifier.normalize.mean)
    weights = plain_weights(classifier.network) | classifier.criterion.state_dict(prefix="criterion.")
    # With those of a timm model's config.json, they rebuild it from its architecture's name.
    arguments = {**getattr(classifier.network, "pretrained_model_args", {}), **(classifier.config.network_args or {})}
    name = classifier.name
    if ":" in name:  # as in local-dir:PATH, which the export must do without
        name = getattr(classifier.network, "pretrained_cfg", {})["architecture"]
    description = {
        "model": name,
        "network_args": arguments,
        "classes": classifier.class_names(),
        "numbered_classes": classifier.spec.numbered_classes,
        "flip_average": flip_average,
        "decoding": classifier.spec.decoding,
        "probabilities": "sigmoid" if isinstance(classifier.criterion, BinaryCrossEntropy) else "softmax",
        "preprocessing": {
            "channels": "RGB" if channels == 3 else "grey",
            "resize_shorter_side": preprocessing.resize,
            "interpolation": preprocessing.interpolation,
            "center_crop": size,
            "crop_mode": preprocessing.crop_mode,
            "aspect": preprocessing.aspect,
            "fill": preprocessing.fill,
            "divide_by": 255,
            "mean": classifier.normalize.mean,
            "std": classifier.normalize.std,
        },
    }
    description |= {} if thresholds is None else {"thresholds": thresholds.tolist()}
    module = _Logits(classifier.network, classifier.criterion, flip_average).to(memory_format=torch.contiguous_format)
    inputs = {"images": torch.zeros(2, channels, *preprocessing.shape)}
    for_timm = partial(_timm_config, classifier, arguments, flip_average)
    return Exportable(module, inputs, ("logits",), weights, description, folder_config=for_timm)


class _Logits(nn.Module):
    def __init__(self, network: nn.Module, criterion: Criterion, flip_average: bool) -> None:
        super().__init__()
        self.network, self.criterion, self.flip_average = network, criterion, flip_average

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.network(images)
        if self.flip_average:
            outputs = (outputs + self.network(images.flip(-1))) / 2
        return self.criterion.logits(outputs)


def _timm_config(classifier: Classifier, arguments: Mapping[str, Any], flip_average: bool) -> dict[str, Any]:
    """Return the config.json of a timm folder, or raise if timm could not reproduce this classifier."""
    config, criterion = getattr(classifier.network, "pretrained_cfg", None) or {}, classifier.criterion
    if "architecture" not in config:
        raise InputError(
            "--out: a folder is for timm's own models. Give a file that ends in .safetensors, .pt2 or .onnx."
        )
    if not isinstance(criterion, CrossEntropy) or criterion.temperature or criterion.normalize:
        raise InputError("--out: timm has no place for this run's criterion. Give a file that ends in .pt2 or .onnx.")
    if flip_average:
        raise InputError(
            "--out: timm has no place for model.flip_average, with which this run was scored. Give a file that ends in "
            ".pt2 or .onnx, or export the plain network with --model.flip_average false."
        )
    classes, preprocessing, normalize = classifier.class_names(), classifier.preprocessing, classifier.normalize
    size = preprocessing.image_size
    of_input = {
        "input_size": [len(normalize.mean), *preprocessing.shape],
        "interpolation": preprocessing.interpolation,
        # timm resizes to floor(size / crop_pct), which rounding must not leave a pixel short.
        "crop_pct": 1.0 if preprocessing.resize == size else size / (preprocessing.resize + 1e-3),
        "crop_mode": preprocessing.crop_mode,
        "mean": normalize.mean,
        "std": normalize.std,
        "num_classes": len(classes),
    }
    return {
        "architecture": config["architecture"],
        "num_classes": len(classes),
        "label_names": classes,
        "model_args": {key: value for key, value in arguments.items() if key != "num_classes"},
        "pretrained_cfg": {key: config[key] for key in _ABOUT_LAYERS if key in config} | of_input,
    }
