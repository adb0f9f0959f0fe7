"""A classifier as ``export`` writes it: its logits, its description, and timm's folder."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tasks.core.errors import InputError
from lightning_tasks.core.privacy import without_home
from lightning_tasks.runtime.hooks import Exportable, parameter_count
from lightning_tasks.vision.classifier import Classifier
from lightning_tasks.vision.losses import BinaryCrossEntropy, Criterion, CrossEntropy
from lightning_tasks.vision.model_card import model_card
from lightning_tasks.vision.network import plain_weights

_ABOUT_LAYERS = ("fixed_input_size", "first_conv", "classifier", "license")


def exportable_of(classifier: Classifier, validation: Mapping[str, Tensor], flip_average: bool) -> Exportable:
    """Return a classifier for export, given the tables of its validation.

    With ``flip_average`` it averages each image with its mirror image.
    """
    thresholds, temperature = validation.get("thresholds"), float(validation.get("temperature", 1))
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
        "temperature": temperature,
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
    if isinstance(classifier.config.criterion, str):
        description |= classifier.config.model_dump(include={"criterion", "criterion_args"})
    module = _Logits(classifier.network, classifier.criterion, flip_average, temperature)
    inputs = {"images": torch.zeros(2, channels, *preprocessing.shape)}
    plain = Exportable(module.to(memory_format=torch.contiguous_format), inputs, ("logits",), weights, description)
    return replace(plain, as_folder=partial(_timm_folder, plain, classifier, validation))


def _timm_folder(
    plain: Exportable, classifier: Classifier, validation: Mapping[str, Tensor]
) -> tuple[Exportable, dict[str, str]]:
    """Return the export with its temperature in the head's weights, as timm has no other place, and the other files."""
    described, network = plain.description, classifier.network
    config = without_home(_timm_config(classifier, described["network_args"], described["flip_average"]))
    weights = plain.weights | {
        name: plain.weights[name] / described["temperature"] for name in classifier.head_weights()
    }
    is_binary = described["probabilities"] == "sigmoid"
    card = model_card(config, classifier.preprocessing.shape, parameter_count(network), validation, is_binary)
    texts = {"config.json": json.dumps(config, indent=2, ensure_ascii=False) + "\n", "README.md": card}
    return replace(plain, weights=weights, description=described | {"temperature": 1.0}), texts


class _Logits(nn.Module):
    def __init__(self, network: nn.Module, criterion: Criterion, flip_average: bool, temperature: float) -> None:
        super().__init__()
        self.network, self.criterion, self.flip_average = network, criterion, flip_average
        self.temperature = temperature

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.network(images)
        if self.flip_average:
            outputs = (outputs + self.network(images.flip(-1))) / 2
        return self.criterion.logits(outputs) / self.temperature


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
