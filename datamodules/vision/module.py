"""The LightningDataModule over labelled images."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from lightning_tasks.core.config import TRAINING, takes
from lightning_tasks.core.console import counted, display_path, echo
from lightning_tasks.core.errors import InputError, SettingError, require_extra
from lightning_tasks.core.sharing import is_sharing
from lightning_tasks.datamodules.base import BuiltInDataModule
from lightning_tasks.datamodules.vision.augmentation import Augmentation, policy_named
from lightning_tasks.datamodules.vision.batches import (
    EvaluationBatches,
    Sampling,
    TrainingBatches,
    windows_mix_classes,
)
from lightning_tasks.datamodules.vision.catalog import SAMPLE, Catalog
from lightning_tasks.datamodules.vision.config import VisionDataConfig
from lightning_tasks.datamodules.vision.decoding import Reader
from lightning_tasks.datamodules.vision.formats.base import ImageSet
from lightning_tasks.datamodules.vision.held import Held, HeldBatches, HeldTrainingBatches, can_be_held
from lightning_tasks.datamodules.vision.preprocessing import Preprocessing
from lightning_tasks.datamodules.vision.spec import ServedImages, VisionRequirements, VisionSpec
from lightning_tasks.datamodules.vision.splits import Split
from lightning_tasks.runtime.loader import ResumableLoader, Slot, training_batches

_MIN_AREA = 0.08
_NO_MODEL = VisionRequirements(VisionSpec())
_DECODING: dict[str, Any] = {"black_level": 0, "white_level": None, "keeps_alpha": True, "scales_each_image": False}
_OF_COLOR_TWIST = ("contrast_range", "brightness_range", "saturation_range", "hue_degrees")
_OF_COLUMNS = ("label_column", "group_column", "split_column", "multi_label")
_OF_LABELS = ("class_names", "num_classes", "labels_path", *_OF_COLUMNS)
_OF_DECODING = ("max_side", "max_pixels", "cache_path", "black_level", "white_level")


class VisionDataModule(BuiltInDataModule):
    """Labelled images. A batch is uint8 (N, C, H, W) images with (N,) labels, or (N, classes) rows if multi-label."""

    config: VisionDataConfig
    _most_default_workers = 16

    @takes(VisionDataConfig)
    def __init__(self, config: VisionDataConfig) -> None:
        require_extra("vision", "VisionDataModule")
        super().__init__(config)
        if config.labels_path is not None and not config.labels_path.is_file():
            raise SettingError("labels_path", f"{config.labels_path} is not a file. Give a CSV, TSV or JSONL table.")
        self._catalog, self._stage = Catalog(config, self._kept_apart, self._loaded_once), "fit"
        self._required = _NO_MODEL
        self._default_preprocessing: dict[str, Any] | None = None
        self._default_decoding: dict[str, Any] | None = None
        self._levels: dict[str, tuple[float, float] | None] = {}  # of black and white, by stage
        self._keeps_windows = False  # whether a resumed run has shuffled its Parquet files in windows so far
        self.features: dict[str, Held] = {}  # those that a frozen backbone has given so far, by stage
        self._features_of: tuple[Path | None, Preprocessing] | None = None
        self._scored: Any = None  # the batches of the latest evaluation
        self.settings_changed()

    def settings_changed(self) -> None:
        if self.config.auto_augment is not None:
            policy_named(self.config.auto_augment, 224, 3)  # only timm can tell whether the name is valid

    def unused_settings(self, stage: str) -> dict[str, str]:
        config, unused = self.config, super().unused_settings(stage)
        if stage == "fit" and self._required.backbone is not None:
            augmenting = {*config.with_role(TRAINING)} - {"shuffle", "seed", "repeats", "balanced"}
            unused |= dict.fromkeys(augmenting, "model.cache_features trains on images that are not augmented")
        if not config.re_prob:
            unused.setdefault("re_count", "data.re_prob is 0")
        if not config.color_twist_prob:
            unused = dict.fromkeys(_OF_COLOR_TWIST, "data.color_twist_prob is 0") | unused
        if config.full_crop:
            unused["crop_fraction"] = "data.full_crop is true"
        return _unused_in_reading(self._catalog, stage) | unused

    def data_spec(self, stage: str, required: Any = None) -> ServedImages:
        """Describe the images of a stage, which are from now on numbered and prepared as ``required`` asks."""
        self._stage, self._required = stage, required if isinstance(required, VisionRequirements) else _NO_MODEL
        known = self._required.spec
        self._default_preprocessing = known.preprocessing
        if stage != "fit":
            self._default_decoding = known.decoding or self._default_decoding
        spec = ServedImages(preprocessing=asdict(self.preprocessing), multi_label=self._is_multi_label)
        if stage == "predict":
            return spec.changed(classes=self._required_classes)
        spec = spec.changed(classes=self.classes, num_classes=len(self.classes))
        if self._required_classes is None:
            images = self._defining_classes(stage)
            has_order = images.named is None or images.named.is_numbered
            spec = spec.changed(has_class_order=has_order, absent_classes=images.absent_classes())
        if stage == "fit" and self._required.counts_classes:
            split = self._numbered(self._splits("fit")[0])
            spec = spec.changed(class_counts=[*split.counts(len(self.classes)).tolist(), len(split)])
        return spec.changed(decoding=self.decoding) if stage == "fit" else spec

    @property
    def classes(self) -> list[str]:
        """The name of each label, which is the same in every split."""
        if self._required_classes is not None:
            return self._required_classes
        found = self._catalog.classes_of(self._defining_classes(self._stage))
        return next((order for order in self._required.class_orders if set(order) == set(found)), found)

    @property
    def preprocessing(self) -> Preprocessing:
        """How evaluation resizes and crops an image. Training crops have the same size."""
        config, defaults = self.config, self._default_preprocessing
        if defaults is None:
            size = self._splits(self._stage)[0].images.native_size
            defaults = {} if size is None else {"image_size": size, "crop_fraction": 1.0}
        given: dict[str, Any] = {
            "image_size": config.image_size,
            "crop_fraction": 1.0 if config.full_crop else config.crop_fraction,
            "interpolation": config.interpolation,
        }
        return Preprocessing(**defaults | {name: value for name, value in given.items() if value is not None})

    @property
    def decoding(self) -> dict[str, Any]:
        """How a file becomes 8-bit RGB. A model keeps this, so that it always sees images in the same way."""
        kept = self._default_decoding or _DECODING
        if kept["white_level"] is None and self.config.white_level is None:  # also if the model has seen only 8 bits
            if self._stage not in self._levels:
                self._levels[self._stage] = self._catalog.levels(self._splits(self._stage)[0])
            if levels := self._levels[self._stage]:
                kept = kept | {"black_level": levels[0], "white_level": levels[1]}
        given = {key: getattr(self.config, key) for key in ("black_level", "white_level", "max_side")}
        decoding = kept | {key: value for key, value in given.items() if value is not None}
        if decoding["white_level"] is not None and decoding["black_level"] >= decoding["white_level"]:
            raise SettingError("black_level", f"is not below white, {decoding['white_level']:,}. Give white_level too.")
        return decoding

    def scored_positions(self, slot: Slot, count: int) -> list[int]:
        """Return the positions in their split of the images in a batch of the latest evaluation."""
        return self._scored.positions(slot, count)

    def names_at(self, stage: str, positions: Sequence[int]) -> list[str]:
        """Return the paths of the images at these positions in a stage's split."""
        return list(map(self._splits(stage)[0].name, positions))

    def pictures_at(self, stage: str, positions: Sequence[int]) -> list[Tensor]:
        """Return the preprocessed images at these positions in a stage's split."""
        split, reader = self._splits(stage)[0], self._reader()
        return [self.preprocessing(split.images.read(int(split.indices[place]), reader)[0]) for place in positions]

    def setup(self, stage: str) -> None:
        self._stage = stage
        if (folder := self.config.cache_path) is not None:
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise SettingError(
                    "cache_path", f"{folder} cannot be made ({error.strerror}). Give another."
                ) from error

    def check_input(self, stage: str, world_size: int = 1) -> str:
        self.setup(stage)
        splits = self._splits(stage)
        if stage != "fit":
            described = [self._describe(split if stage == "predict" else self._numbered(split)) for split in splits]
            return f"{' and '.join(described)}, at {self.preprocessing.image_size} pixels"
        training_batches(len(splits[0]), self.config.batch_size, world_size)
        images = self._defining_classes("fit")
        if len(occurring := {*self._catalog.classes_of(images)} - {*images.absent_classes()}) < 2:
            raise InputError(f"{splits[0].images.origin}: has the one class {''.join(occurring)}. Give at least two.")
        val = self._catalog.validation
        text = f"{self._describe(self._numbered(splits[0]))}; validation on "
        return text + ("nothing" if val is None else self._describe(self._numbered(val)))

    def train_dataloader(self) -> ResumableLoader:
        config, split = self.config, self._numbered(self._splits("fit")[0])
        sampling = Sampling(config, self._seed)
        if self._required.backbone is not None:
            return ResumableLoader(self._feature_batches("fit", config.batch_size, sampling))
        reader = self._reader(is_rough=config.auto_augment is not None)
        min_area = config.min_area or (1 if split.images.native_size else _MIN_AREA)
        flip_prob = 0.5 if config.flip_prob is None and config.path in (None, SAMPLE) else config.flip_prob or 0
        if (config.shuffle or config.balanced) and not self._keeps_windows and not windows_mix_classes(split):
            split.images.allow_any_order(config.cache_path)
        augmentation = Augmentation(config, self.preprocessing, min_area, flip_prob)
        arguments = (split, reader, self._catalog.bad_files, config.batch_size, augmentation, sampling)
        if config.auto_augment is not None or not can_be_held(split, self.preprocessing):
            most_workers = None if config.auto_augment else self._few_workers_for(split)
            return self._reading_ahead(TrainingBatches(*arguments), most_workers)
        if config.num_workers:
            return self._reading_ahead(HeldTrainingBatches(*arguments, works_ahead=False))
        return ResumableLoader(HeldTrainingBatches(*arguments, device=self._root_device))

    def val_dataloader(self) -> Any:
        does_without = not self._needs_validation_data and self._catalog.validation is None
        return [] if does_without else self._evaluation_loader("validate")

    def test_dataloader(self) -> ResumableLoader:
        return self._evaluation_loader("test")

    def predict_dataloader(self) -> ResumableLoader:
        return self._evaluation_loader("predict")

    def state_dict(self) -> dict[str, Any]:
        if self._stage != "fit":
            return {}
        return {
            "default_preprocessing": self._default_preprocessing,
            "training_images": len(self._catalog.training(self._catalog.path)),
            "decoding": self.decoding,
            "keeps_windows": self._keeps_windows,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._stage != "fit":
            return
        # By now the model has the size of the stage that it was saved in, which is no default for the others.
        self._default_preprocessing = state_dict["default_preprocessing"]
        self._default_decoding, self._keeps_windows = state_dict["decoding"], state_dict["keeps_windows"]
        if (before := state_dict["training_images"]) != (now := self.state_dict()["training_images"]):
            echo(f"The training data has changed, from {before:,} images to {now:,}.")

    @property
    def _required_classes(self) -> list[str] | None:
        """The classes that the model insists on, if it does."""
        return self._required.spec.classes or (None if self._stage == "fit" else self._required.trained_classes)

    @property
    def _is_multi_label(self) -> bool:
        """Whether targets are rows of 0 and 1. Training follows the data, and evaluation follows the model."""
        if self._stage == "fit" or self._required is _NO_MODEL:
            return self._splits(self._stage)[0].is_multi
        return self._required.spec.multi_label

    @property
    def _val_batch_size(self) -> int:
        """The batch size of evaluation, which does not follow a stage's."""
        return self.config.val_batch_size or self._catalog.config.batch_size

    @property
    def _seen_as(self) -> tuple[Any, ...]:
        """What a prepared image and its label depend on besides the settings."""
        return self.preprocessing, self.decoding, self.classes, self._root_device

    def _splits(self, stage: str) -> list[Split]:
        catalog = self._catalog
        if stage in ("fit", "predict"):
            return [catalog.training(self.config.path or SAMPLE)] if stage == "fit" else catalog.everything
        if (split := catalog.test if stage == "test" else catalog.validation) is None:
            raise InputError(f"{catalog.path}: has no validation images. Give some as val_path.")
        return [split]

    def _defining_classes(self, stage: str) -> ImageSet:
        """Return the images that define the classes. Scoring other data does not need the built-in ones."""
        catalog = self._catalog
        is_elsewhere = self.config.val_path is not None or (stage == "test" and self.config.test_path is not None)
        if stage == "fit":
            return catalog.training(catalog.path).images
        if catalog.has_training_split and not (is_elsewhere and catalog.path == SAMPLE):
            return catalog.whole_training_split.images
        return self._splits(stage)[0].images

    def _numbered(self, split: Split) -> Split:
        """Return a split whose labels index ``classes``."""
        classes, is_multi = self.classes, self._is_multi_label
        if split.is_multi and not is_multi:
            raise InputError(
                f"{split.images.origin}: has several labels for an image, and the model takes one. "
                "Train a new one on such data."
            )
        is_kept_head = classes in (self._required_classes, *self._required.class_orders)
        by_number = self._required.spec.numbered_classes or not is_kept_head
        numbered = split.numbered_by(classes, self._catalog.names_of(split.images), by_number)
        return replace(numbered, width=len(classes) if is_multi else None)

    def _reader(self, is_rough: bool = False) -> Reader:
        return Reader(replace(self._catalog.decoder, is_rough=is_rough, **self.decoding), self.config.cache_path)

    def _describe(self, split: Split) -> str:
        origin = split.images.origin
        place = "the built-in sample" if origin.parent == SAMPLE else display_path(origin)
        text = f"{counted(len(split), 'held-out image' if split.is_held_out else 'image')} from {place}"
        if split.images.classes is not None and split.labels is not None:
            counts = split.counts(len(self.classes))
            if missing := [name for name, count in zip(self.classes, counts, strict=True) if not count]:
                text += f" (missing: {', '.join(missing[:5])}{', ...' if len(missing) > 5 else ''})"
        return text

    def _evaluation_loader(self, stage: str) -> ResumableLoader:
        scores_fold = stage == "validate" and self.config.fold is not None
        if self._required.backbone is not None and (self._is_fitting or scores_fold):
            loader = ResumableLoader(self._feature_batches(stage, self._val_batch_size, None))
        else:
            loader = self._images_in_order(self._splits(stage), is_labelled=stage != "predict")
            batches = loader.batches
            assert isinstance(batches, EvaluationBatches)
            if self._is_fitting and can_be_held(split := batches.splits[0], self.preprocessing):
                prepare, name = partial(Held.images, batches, self._root_device), ("held", self.preprocessing.shape)
                held = self._loaded_once(name, prepare, self.config.fold, *self._seen_as)
                loader = ResumableLoader(HeldBatches(held, self._val_batch_size, None, split.strata()))
        self._scored = loader.batches
        return loader

    def _feature_batches(self, stage: str, batch_size: int, sampling: Sampling | None) -> HeldBatches:
        if self._features_of != (source := (self.config.path, self.preprocessing)):  # a stage may change them
            self.features, self._features_of = {}, source
        if stage not in self.features:
            self.features[stage] = self._features(self._splits(stage)[0], stage)
        features = self.features[stage]
        return HeldBatches(features, batch_size, sampling, self._splits(stage)[0].strata()[features.positions])

    def _features(self, split: Split, stage: str) -> Held:
        """Return a split's features. Those of a fold are a part of all folds', so that each image is read only once."""
        catalog, backbone, computed = self._catalog, self._required.backbone, split
        assert backbone is not None
        if self.config.folds and catalog.has_training_split and split.images is catalog.whole_training_split.images:
            computed, stage = catalog.whole_training_split, "folds"

        def compute() -> Held:
            return Held.features(self._images_in_order([computed], is_labelled=True), backbone, self._root_device)

        identity = self._required.backbone_identity() if is_sharing() else None
        features = self._loaded_once(("features", stage), compute, identity, self._val_batch_size, *self._seen_as)
        return features if computed is split else features.part(np.searchsorted(computed.indices, split.indices))

    def _images_in_order(self, splits: list[Split], is_labelled: bool) -> ResumableLoader:
        splits = [self._numbered(split) if is_labelled else split for split in splits]
        arguments = (self._val_batch_size, self.preprocessing, not is_labelled)
        batches = EvaluationBatches(splits, self._reader(), self._catalog.bad_files, *arguments)
        return self._reading_ahead(batches, self._few_workers_for(splits[0]))

    def _few_workers_for(self, split: Split) -> int | None:
        """Return a limit on the workers for small images, which cost less to prepare than workers do to start."""
        size = split.images.native_size
        return 2 if size and self.preprocessing.image_size <= 2 * size else None


def _unused_in_reading(catalog: Catalog, stage: str) -> dict[str, str]:
    """Return the settings of the splits, labels and decoding that have no effect, each with the reason."""
    if stage == "predict":
        unused = dict.fromkeys(("val_path", "test_path", "val_fraction"), "predict reads all of data.path")
        return unused | dict.fromkeys(_OF_LABELS, "predict reads no labels")
    sets, unused = [split.images for split in catalog.opened.values()], {}
    if stage == "validate":
        unused["test_path"] = "validate reads no test data"
    if stage != "test" and not catalog.holds_out:
        unused["val_fraction"] = "there is validation data, so that nothing is held out"
    if not any(place.table for place in catalog.opened):
        unused["split_column"] = "the splits follow from the names of the files and folders"
    if not any(images.has_columns for images in sets):
        unused |= dict.fromkeys(("id_column", *_OF_COLUMNS), "the labels come from no table")
    if all(images.classes not in (None, catalog.config.class_names) for images in sets):
        unused["class_names"] = "the data names its classes itself"
    if (count := catalog.config.num_classes) and all(len(catalog.classes_of(images)) != count for images in sets):
        unused["num_classes"] = "the data has another number of classes"
    if all(images.native_size for images in sets):
        unused |= dict.fromkeys(_OF_DECODING, "IDX and CIFAR images need no decoding")
    return unused
