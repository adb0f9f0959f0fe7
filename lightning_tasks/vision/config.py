"""The settings of ``VisionTask``."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from lightning_tasks.core import checks
from lightning_tasks.core.config import (
    COMMON,
    FIXED,
    MODULE,
    NEUTRAL,
    STAGED,
    TRAINING,
    GradientTaskConfig,
    Module,
    OptimizerFactory,
    Weights,
    setting,
)
from lightning_tasks.core.errors import InputError, SettingError

_CRITERIA = ("cross_entropy", "binary", "arcface", "cosface", "sphereface", "adacos")


class VisionConfig(GradientTaskConfig):
    """An image classifier's network, loss and optimiser."""

    run_entries = tuple(
        f"{split}-{table}.csv" for split in ("val", "test", "all") for table in ("classes", "doubtful-labels")
    )

    name: str | None = setting("resnet18", COMMON, FIXED)
    """The network: any timm model, such as resnet50 or resnet18.a1_in1k. For images under 64 pixels there are also
    small16, small32 and quick24."""
    pretrained: bool = setting(False, COMMON, FIXED)
    """Start from timm's pretrained weights. Their statistics and preprocessing become the defaults."""
    network_args: dict[str, Any] | None = setting(None, FIXED)
    """Arguments for timm.create_model, such as drop_path_rate."""
    network: Module | None = setting(None, FIXED, MODULE)
    """A module from images to logits, in place of ``name``."""
    classes: list[str] | None = setting(None, FIXED)
    """The names of the network's outputs, in order. The default is the data's classes."""
    num_classes: int | None = setting(None, FIXED, at_least=1)
    """The number of outputs. The default is one for each of the data's classes."""
    init_from: Path | None = setting(None, COMMON, FIXED)
    """A checkpoint or a state dict to start from. Our checkpoints and exports bring their architecture. For
    sota_imagenet's checkpoints and bare state dicts, give ``name`` or ``network`` too."""
    init_weights: Weights = setting("auto", FIXED)
    """Which weights to take from ``init_from``: live, averaged, or auto for those that its run validated."""
    init_optimizer: bool = setting(False, FIXED, TRAINING)
    """Also take over the optimiser's state from ``init_from``."""
    mean: list[float] | None = setting(None, FIXED)
    """The mean of each channel, on a scale from 0 to 1. The default is that of the weights, or else 0.5."""
    std: list[float] | None = setting(None, FIXED, above=0)
    """The standard deviation of each channel. The default is that of the weights, or else 0.2."""
    weight_standardization: bool = setting(False, FIXED)
    """Standardise the weights of each convolution that is not grouped."""
    init_gamma: float | None = setting(None, above=0)
    """Draw the weights of new convolutions from N(0, gamma^2 / fan_in). Loaded weights are never overwritten."""
    bn_momentum: float | None = setting(None, TRAINING, at_least=0, at_most=1)
    """The weight of each new batch in batch norm's running statistics. The default is the network's."""
    channels_last: bool = setting(True)
    """Keep weights and images in the channels-last memory layout, which is faster on most devices."""
    freeze_backbone: bool = setting(False, COMMON, STAGED, TRAINING)
    """Train only the head, with the rest in evaluation mode. A later stage may unfreeze it."""
    backbone_lr_scale: float = setting(1.0, FIXED, TRAINING, at_least=0)
    """The learning rate of everything but the head, relative to the head's."""
    optimizer: str | OptimizerFactory = setting("sgd", COMMON, FIXED, TRAINING, MODULE)
    """The optimiser: muon_adamw, or a name from torch.optim or timm.optim. It may also be an import path, or in
    Python a class or a function."""
    lr: float = setting(0.1, COMMON, TRAINING, above=0)
    """The learning rate. Given on top of a config with stages, it becomes their highest learning rate."""
    momentum: float = setting(0.9, TRAINING, at_least=0)
    """The momentum, for the optimisers that have one."""
    weight_decay: float = setting(1e-4, COMMON, TRAINING, at_least=0)
    """The weight decay, as the optimiser defines it."""
    optimizer_args: dict[str, Any] | None = setting(None, TRAINING)
    """Further arguments for the optimiser, such as betas or nesterov."""
    filter_from_wd: list[str] | None = setting(None, FIXED, TRAINING)
    """Exempt from weight decay the parameters whose names contain one of these. Any list, even an empty one, also
    exempts vectors and biases."""
    criterion: str | Module = setting("cross_entropy", FIXED, MODULE)
    """The loss: cross_entropy, binary, arcface, cosface, sphereface, adacos, or any loss module."""
    criterion_args: dict[str, Any] | None = setting(None, FIXED)
    """Arguments for a named loss. cross_entropy and binary take weight (a list, or balanced), temperature and
    normalize, and binary also threshold. The others take embedding_size, margin, and scale or momentum."""
    label_smoothing: float = setting(0.0, STAGED, at_least=0, at_most=1)
    """The label smoothing of the named losses, except binary."""
    one_hot_targets: bool = setting(False)
    """Give a loss module one-hot rows. Otherwise it gets labels, and rows only when mixup or cutmix is on."""
    mixup_alpha: float = setting(0.0, STAGED, TRAINING, at_least=0)
    """The parameter of mixup's Beta distribution, usually 0.2. With 0 there is no mixup."""
    cutmix_alpha: float = setting(0.0, STAGED, TRAINING, at_least=0)
    """The parameter of cutmix's Beta distribution, usually 1. With 0 there is no cutmix."""
    mix_prob: float = setting(0.5, STAGED, TRAINING, at_least=0, at_most=1)
    """The probability that mixup or cutmix is applied to a batch."""
    histograms: bool = setting(False, NEUTRAL, TRAINING)
    """Log a histogram of each weight tensor to TensorBoard when an epoch starts."""
    layer_decay: float | None = setting(None, FIXED, TRAINING, above=0, at_most=1)
    """Give each layer of a timm model this fraction of the learning rate of the layer above it."""
    cache_features: bool = setting(False, TRAINING)
    """With ``freeze_backbone``, compute each image's features once, without augmentation, and train on those."""
    flip_average: bool = setting(False)
    """Outside training, average the scores of each image and its mirror image."""
    class_metrics: bool = setting(False, NEUTRAL)
    """Log balanced accuracy, F1 and the calibration error during fit too, as validate and test do."""
    outputs: Literal["label", "probabilities", "embeddings"] = setting("label", NEUTRAL)
    """What predict writes: the label, the label with each class's probability, or the embeddings."""

    @property
    def mixes(self) -> bool:
        """Whether any batch can get mixup or cutmix."""
        return bool(self.mix_prob and (self.mixup_alpha or self.cutmix_alpha))

    @classmethod
    def config_for_file(cls, path: Path) -> dict[str, Any] | None:
        """Let an exported folder or .safetensors file stand in for a run."""
        file, described = path / "model.safetensors" if path.is_dir() else path, {}
        if file.suffix.lower() in (".safetensors", ".onnx", ".pt2") and file.is_file():
            with suppress(OSError, ValueError):
                described = json.loads(file.with_suffix(".json").read_bytes())
        if not isinstance(described, dict) or described.get("task") != "VisionTask":
            return None
        if not (
            weights := file if file.suffix.lower() == ".safetensors" else file.with_suffix(".safetensors")
        ).is_file():
            raise InputError(
                f"{path}: is a program, which is never run here. Give its run, or export that as {weights.name}."
            )
        settings = {"criterion": "binary"} if described.get("probabilities") == "sigmoid" else {}
        settings |= {key: described[key] for key in ("flip_average", "criterion", "criterion_args") if key in described}
        model = {"class_path": "VisionTask", "init_args": {"init_from": str(weights), **settings}}
        return {"model": model, "data": {"class_path": "VisionDataModule"}}

    def check(self) -> None:
        super().check()
        if self.cache_features and (self.mixes or not self.freeze_backbone):
            raise SettingError("cache_features", "needs freeze_backbone true and no mixing. Change those, or omit it.")
        names = self.classes or []
        if len(set(names)) < len(names) or len(names) > (self.num_classes or len(names)):
            raise SettingError("classes", "give each name once, and no more of them than num_classes.")
        if isinstance(self.criterion, str):
            checks.choice("criterion", self.criterion, _CRITERIA)
        elif self.criterion_args:
            raise SettingError("criterion_args", "are only for the named losses. Give a module its own init_args.")
        elif self.label_smoothing:
            raise SettingError(
                "label_smoothing", "does not reach a loss module. Set it to 0, and smooth in that module."
            )
