"""A network with its criterion, classes and preprocessing: where each comes from, and how they are kept in step."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_tasks.components.modes import in_evaluation_mode
from lightning_tasks.components.state_dicts import load_strictly
from lightning_tasks.core import checks
from lightning_tasks.core.console import display_path, echo, warn
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.datamodules.vision.decoding import FIRST_DECODING
from lightning_tasks.datamodules.vision.preprocessing import Normalize, Preprocessing
from lightning_tasks.vision import network as networks
from lightning_tasks.vision import surgery
from lightning_tasks.vision.losses import BinaryCrossEntropy, Criterion, MarginCriterion, create_criterion
from lightning_tasks.vision.original import SavedClassifier


@dataclass(frozen=True)
class ClassifierConfig:
    """The arguments of VisionTask that make the classifier."""

    name: str | None
    pretrained: bool
    network_args: dict[str, Any] | None
    network: nn.Module | None
    classes: list[str] | None
    num_classes: int | None
    mean: list[float] | None
    std: list[float] | None
    preprocessing: dict[str, Any] | None
    weight_standardization: bool
    init_gamma: float | None
    bn_momentum: float | None
    channels_last: bool
    criterion: str | nn.Module
    criterion_args: dict[str, Any] | None
    one_hot_targets: bool
    multi_label: bool | None
    decoding: dict[str, Any] | None

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Self:
        return cls(**{field.name: arguments[field.name] for field in fields(cls)})

    def following(self, saved: SavedClassifier) -> Self:
        """With the architecture of one of our checkpoints, and its input wherever that has not been given."""
        if not saved.settings:
            return self
        keys = ["name", "network_args", "weight_standardization"]
        for key in keys[1:]:
            if getattr(self, key) and getattr(self, key) != saved.settings[key]:
                warn(f"model.{key} is ignored, as the architecture comes from {display_path(saved.path)}.")
        keys += [key for key in ("mean", "std", "preprocessing") if getattr(self, key) is None]
        # A margin criterion's weights are the real head, without which the network gives no classes.
        if "weight" in saved.criterion and self.criterion == "cross_entropy":
            keys += ["criterion", "criterion_args"]
        later: dict[str, Any] = {
            key: saved.settings.get(key) for key in ("multi_label", "decoding")
        }  # earlier files lack them
        return replace(self, pretrained=False, **later, **{key: saved.settings[key] for key in keys})


class Classifier:
    """``classes`` is None until the data has named them. ``weights_name`` is None for a newly initialised network."""

    class_count: int
    _head_is_trained: bool
    _trained_classes: list[str] | None  # what that head was trained for, if its file says

    def __init__(self, config: ClassifierConfig, saved: SavedClassifier | None) -> None:
        self.saved = saved
        self.config = config = config if self.saved is None else config.following(self.saved)
        self.gamma = checks.optional_positive("init_gamma", config.init_gamma)
        self.name = str(config.name) if config.network is None else type(config.network).__name__
        self.weights_name = self.saved.weights_name if self.saved else "pretrained" if config.pretrained else None
        self.network, self.criterion = self._build_network(), self._build_criterion()
        self._kept_in_eval = [layer for layer in self.network.modules() if self.network.training and not layer.training]
        self._checked_sizes: set[int] = set()

        expected = networks.expectations_of(self.network, config.pretrained)
        channels = networks.input_channels(self.network)
        self.normalize = Normalize(config.mean or expected.mean, config.std or expected.std, channels)
        self.preprocessing = expected.preprocessing
        if config.preprocessing is not None:
            known = [field.name for field in fields(Preprocessing)]
            self.preprocessing = Preprocessing(**checks.mapping("preprocessing", config.preprocessing, known))

        self.classes = None if config.classes is None else [str(name) for name in config.classes]
        self.fixed_count = checks.optional_count("num_classes", config.num_classes)
        self._start_head()
        self._lay_out()

    def settings(self) -> dict[str, Any]:
        """The task's arguments that rebuild all of this, but for the weights."""
        config = self.config
        return {
            "name": config.name if config.network is None else None,
            "network_args": config.network_args,
            "weight_standardization": config.weight_standardization,
            "classes": self.classes,
            "num_classes": self.class_count or None,
            "mean": self.normalize.mean,
            "std": self.normalize.std,
            "preprocessing": None if self.preprocessing is None else asdict(self.preprocessing),
            **({"criterion": config.criterion} if isinstance(config.criterion, str) else {}),
            "criterion_args": config.criterion_args,
            "multi_label": config.multi_label,
            "decoding": config.decoding,
        }

    def resume(self, settings: Mapping[str, Any]) -> None:
        """A checkpoint's weights are about to be loaded, which mean nothing under other classes."""
        before = settings["classes"]
        if None not in (before, self.classes) and before != self.classes:
            raise InputError(
                f"The checkpoint's classes are {_listed(before)}, and the data's {_listed(self.classes or [])}. "
                "Give its classes to VisionTask, or start a new run from it with init_from."
            )
        self.config = replace(self.config, decoding=settings.get("decoding"))
        if settings["preprocessing"] is not None:
            self.preprocessing = Preprocessing(**settings["preprocessing"])

    def class_names(self) -> list[str]:
        """Numbers, where neither the data nor the weights have names."""
        names = self.classes or self._trained_classes
        if names is None and self.weights_name == "pretrained" and self._head_is_trained:
            names = self._trained_classes = networks.imagenet_names(self.network)
        names = names or []
        return [*names, *map(str, range(len(names), self.class_count))]

    def meet(self, data: Any, stage: str) -> None:
        """Take the classes from a VisionDataModule or impose them on it, and give it its default preprocessing."""
        is_evaluation = stage != "fit" and self._head_is_trained
        if stage == "fit":
            self._take_labels_of(data)
        if self.classes is None and is_evaluation and self.saved is not None:
            self.classes = self._trained_classes
        if self.classes is None and stage != "predict":
            self._take_classes(data.own_classes(stage), is_evaluation)
        decoding = self.config.decoding
        if decoding is None and stage != "fit" and self.weights_name != "pretrained":
            decoding = FIRST_DECODING
        data.serve(
            stage, self.classes, self.preprocessing, None if stage == "fit" else decoding, bool(self.config.multi_label)
        )
        if stage == "fit":
            self.config = replace(self.config, decoding=data.decoding)
            self._balance(data)
        self._check_size(data.preprocessing.image_size)

    def prepare(self, images: Tensor) -> Tensor:
        images = self.normalize(images)
        is_batch = images.dim() == 4 and self.config.channels_last
        return images.contiguous(memory_format=torch.channels_last) if is_batch else images

    def only_head(self) -> nn.Module:
        """For embeddings that were computed once."""
        heads = list(networks.head_layers(self.network).values())
        if len(heads) != 1 or not isinstance(heads[0], nn.Linear):
            raise SettingError("cache_features", f"{self.name} does not end in one linear layer. Leave it out.")
        return heads[0]

    def head_weights(self) -> set[str]:
        heads = networks.head_layers(self.network).items()
        return {name for prefix, layer in heads for name, _ in layer.named_parameters(prefix)}

    def set_smoothing(self, smoothing: float) -> None:
        self.criterion.smoothing = checks.probability("label_smoothing", smoothing)
        if smoothing and not isinstance(self.config.criterion, str):
            raise SettingError(
                "label_smoothing", "does not reach a loss module. Set it to 0, and smooth in that module."
            )

    def set_training_modes(self, frozen_backbone: bool) -> None:
        """Lightning never calls ``train``. A frozen backbone must not move its batch-norm statistics either."""
        self.network.train(not frozen_backbone)
        self.criterion.train()
        for layer in self._kept_in_eval:
            layer.training = False

    def _build_network(self) -> nn.Module:
        config = self.config
        if config.network is not None:
            network = config.network
        elif config.name is not None:
            network = networks.create_network(
                config.name, config.pretrained and not self.saved, config.network_args or {}
            )
        else:
            raise SettingError("name", "give a model's name, or as network the module that was trained.")
        if self.saved is not None:
            self.saved.load_into(network, self.name)
        elif self.gamma is not None and not config.pretrained:
            surgery.initialize(network, self.gamma)
        if config.bn_momentum is not None:
            surgery.set_batch_norm_momentum(network, checks.probability("bn_momentum", config.bn_momentum))
        return network

    def _build_criterion(self) -> Criterion:
        config = self.config
        if isinstance(config.criterion, str):
            given = (config.criterion_args or {}).items()
            return create_criterion(config.criterion, {k: v for k, v in given if (k, v) != ("weight", "balanced")})
        if config.criterion_args:
            raise SettingError("criterion_args", "are for the named criteria. Give a module its own init_args.")
        return (
            config.criterion
            if isinstance(config.criterion, Criterion)
            else Criterion(config.criterion, config.one_hot_targets)
        )

    def _take_labels_of(self, data: Any) -> None:
        """Several labels need a yes or a no for each class."""
        is_multi = data.has_several_labels("fit")
        self.config = replace(self.config, multi_label=is_multi or None)
        if is_multi and isinstance(self.criterion, MarginCriterion):
            raise SettingError(
                "model.criterion", "takes one label for a picture, and the data has several. Give binary."
            )
        if is_multi and self.config.criterion == "cross_entropy":
            self.config = replace(self.config, criterion="binary")
            self.criterion = self._build_criterion()

    def _balance(self, data: Any) -> None:
        """Each class then weighs as much as any other, or under binary, its yeses as much as its noes."""
        if (arguments := self.config.criterion_args or {}).get("weight") == "balanced":
            counts, total = data.class_counts()
            others = total - counts if isinstance(self.criterion, BinaryCrossEntropy) else total / len(counts)
            weights = (others / counts.clip(min=1)).clip(min=1e-3).round(4).tolist()
            weights += [1.0] * (self.class_count - len(weights))
            self.config = replace(self.config, criterion_args=arguments | {"weight": weights})
            self.criterion = self._build_criterion()

    def _start_head(self) -> None:
        saved, is_margin = self.saved, isinstance(self.criterion, MarginCriterion)
        settings = {} if saved is None else saved.settings
        self._trained_classes = settings.get("classes")
        self.class_count = settings.get("num_classes") or networks.output_width(self.network) or 0
        # A module that the user built may hold trained weights, for all we know.
        self._head_is_trained = bool(self.weights_name or self.config.network) and not is_margin
        if saved is not None and saved.criterion:
            self._head_is_trained = settings.get("criterion") == self.settings()["criterion"] if is_margin else False
            if self._head_is_trained or not settings.get("criterion"):
                self.criterion.outputs_for(self.class_count)
                remedy = "Give its run's criterion and criterion_args."
                load_strictly(self.criterion, saved.criterion, saved.path, "the criterion", remedy)
                self._head_is_trained = True
        if self.classes is not None:
            if len(set(self.classes)) < len(self.classes) or len(self.classes) > (
                self.fixed_count or len(self.classes)
            ):
                raise SettingError("classes", "give each name once, and no more of them than num_classes.")
            self._take_classes(self.classes, is_evaluation=False, quietly=not self.weights_name)
        elif self.fixed_count not in (None, self.class_count) or (is_margin and not self._head_is_trained):
            self._fit_head(self.fixed_count or self.class_count, keep=False, quietly=not self.weights_name)

    def _take_classes(self, classes: Sequence[str], is_evaluation: bool, quietly: bool = False) -> None:
        count, trained = self.fixed_count or len(classes), self._trained_classes
        if len(classes) > count:
            raise SettingError(
                "model.num_classes", f"is {count}, and the data has {len(classes):,} classes. Leave it out."
            )
        is_same = count == self.class_count and (trained is None or set(trained) == set(classes))
        if is_evaluation and not is_same:
            raise InputError(
                f"The weights are for {self.class_count:,} classes, and the data has {len(classes):,} "
                f"({_listed(classes)}). Train a head for them with fit, or give the data that they were trained for."
            )
        self._fit_head(count, keep=is_same and self._head_is_trained, quietly=quietly)
        self.classes = list(trained if is_same and trained and self.config.classes is None else classes)

    def _fit_head(self, count: int, keep: bool, quietly: bool) -> None:
        has_own_classes = isinstance(self.criterion, MarginCriterion)
        width = None if keep and has_own_classes else self.criterion.outputs_for(count)
        takes_embeddings = hasattr(self.criterion.loss, "logits")
        is_stale = self._head_is_trained and not keep and not has_own_classes
        if not takes_embeddings and width is not None and (is_stale or width != networks.output_width(self.network)):
            networks.replace_head(self.network, width)
            for layer in networks.head_layers(self.network).values() if self.gamma else ():
                surgery.initialize(layer, self.gamma or 1)
            self._lay_out()
        if self._head_is_trained and self.class_count and not keep and not quietly and not takes_embeddings:
            echo(f"The head was for {self.class_count:,} other classes, and is replaced by a new one for {count:,}.")
        if not keep:
            self._head_is_trained, self._trained_classes = False, None
        self.class_count = count

    def _lay_out(self) -> None:
        if self.config.weight_standardization:
            surgery.standardize_convolutions(self.network)
        if self.config.channels_last:
            for weight in self.network.parameters():
                if weight.dim() == 4:
                    weight.data = weight.data.contiguous(memory_format=torch.channels_last)

    @torch.no_grad()
    def _check_size(self, size: int) -> None:
        if size in self._checked_sizes:
            return
        try:
            example = self.normalize.scale.new_zeros(1, len(self.normalize.mean), size, size)
            with in_evaluation_mode(self.network):
                self.network(self.prepare(example))
        except (RuntimeError, AssertionError, ValueError) as error:
            reason = " ".join(str(error).split())[:160]
            raise SettingError(
                "image_size", f"{self.name} cannot take {size} pixels ({reason}). Give another."
            ) from error
        self._checked_sizes.add(size)


def _listed(classes: Sequence[str]) -> str:
    return ", ".join(classes[:5]) + (", ..." if len(classes) > 5 else "")
