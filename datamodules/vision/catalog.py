"""Which images each of training, validation, testing and prediction reads, and what their classes are."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from lightning_tasks.core.console import display_path, echo, warn
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.datamodules.vision.batches import BadFiles
from lightning_tasks.datamodules.vision.decoding import FULL_RANGE, BadImage, Decoder, brightest_of_deep
from lightning_tasks.datamodules.vision.files import has_labels, names_of_labels, open_everything, open_images
from lightning_tasks.datamodules.vision.folders import StoredImages
from lightning_tasks.datamodules.vision.image_set import ImageSet
from lightning_tasks.datamodules.vision.labels import ColumnChoice
from lightning_tasks.datamodules.vision.layouts import Finder, Layout, Place
from lightning_tasks.datamodules.vision.splits import Split

_DEFAULT_VAL_FRACTION = 0.1
_SAMPLED_PICTURES = 200
_MOST_CLASSES = 1_000_000


@dataclass
class Catalog:
    """Each place is listed and checked once, when it is first needed. VisionDataModule describes the fields."""

    path: Path
    val_path: Path | None
    test_path: Path | None
    val_fraction: float | None
    use_tfrecords: bool
    class_names: list[str] | None
    num_classes: int | None
    decoder: Decoder
    bad_files: BadFiles
    choice: ColumnChoice
    labels_path: Path | None
    _opened: dict[Place, Split] = field(default_factory=dict)
    _training: dict[Path, Split] = field(default_factory=dict)

    def training(self, path: Path) -> Split:
        """At ``path``, or at a stage's folder. In either, the images that validation has are left out."""
        if path not in self._training:
            place = self._layout_of("path", path).train
            if place is None:
                raise SettingError("path", f"{path} has no train split. Give the folder that holds train/ and val/.")
            split, val = self._open(place), self.validation
            if val is not None and self.holds_out:
                split = split.without(val)
            elif val is not None and self.val_path and val.images.origin.resolve().is_relative_to(place.path.resolve()):
                warn("val_path lies within the training data, so its scores will be too good. Move it out.")
            if val is not None and (self.val_path is None or not self.val_path.is_relative_to(path)):
                _refuse_overlap(split, val)
            self._training[path] = split
        return self._training[path]

    @cached_property
    def validation(self) -> Split | None:
        if self.val_path is not None:
            layout = self._layout_of("val_path", self.val_path)
            return self._open(layout.val or self._labelled_test(layout) or layout.train)
        if not self.holds_out:
            return self._open(self._layout.val or self._layout.test)
        if self.val_fraction == 0:
            return None
        held_out = self._open(self._layout.train).held_out(self.val_fraction or _DEFAULT_VAL_FRACTION)
        if not len(held_out):
            echo("No class has two different pictures, so none can be held out for validation.")
        return held_out if len(held_out) else None

    @cached_property
    def test(self) -> Split | None:
        if self.test_path is None:
            place = self._layout.test if self._has_labelled_test or self._layout.train is None else None
        else:
            layout = self._layout_of("test_path", self.test_path)
            place = self._labelled_test(layout) or layout.val or layout.train
        return self.validation if place is None else self._open(place)

    @cached_property
    def everything(self) -> list[Split]:
        return [
            Split(images, np.arange(len(images)))
            for images in open_everything(self.path, self.use_tfrecords, self.choice)
        ]

    @cached_property
    def holds_out(self) -> bool:
        """Whether validation takes its images from the training split."""
        if self.val_path is not None or self._layout.val is not None or self._layout.train is None:
            return False
        return self.val_fraction is not None or not self._has_labelled_test

    @property
    def has_training_split(self) -> bool:
        return self._layout.train is not None

    def white_level(self, split: Split) -> int:
        """A camera of 10 or 12 bits writes 16-bit files, most of whose range stays dark."""
        found: list[int] = []
        # A few tell whether there are any. Pictures in blocks are slow to skip through.
        spread = len(split) if split.images.blocks is None else min(len(split), _SAMPLED_PICTURES)
        for count in (_SAMPLED_PICTURES // 25, _SAMPLED_PICTURES):
            for index in split.indices[np.unique(np.linspace(0, spread - 1, count).astype(int))].tolist():
                with suppress(BadImage):
                    brightest = brightest_of_deep(split.images.data(index) or b"", self.decoder.max_pixels)
                    found += [] if brightest is None else [brightest]
            if not found:
                return FULL_RANGE
        level = next(2**bits - 1 for bits in range(8, 17, 2) if max(found) < 2**bits)
        if level < FULL_RANGE:
            echo(
                f"The 16-bit pictures reach {max(found):,}, so {level:,} is taken as white. data.white_level sets that."
            )
        return level

    def names_of(self, images: ImageSet) -> list[str] | None:
        """What a set's own labels are called, if anything says."""
        return images.classes or self.class_names or names_of_labels(images)

    def classes_of(self, images: ImageSet) -> list[str]:
        if names := self.names_of(images):
            return names
        count = self.num_classes or int(images.labels().max()) + 1
        if count > _MOST_CLASSES:
            raise InputError(f"{images.origin}: has a label of {count - 1:,}. Number the classes from 0.")
        return [str(label) for label in range(count)]

    @cached_property
    def _layout(self) -> Layout:
        return Finder("path", self.use_tfrecords, self.choice, self.labels_path).layout(self.path)

    def _layout_of(self, key: str, path: Path) -> Layout:
        return self._layout if path == self.path else Finder(key, self.use_tfrecords, self.choice).layout(path)

    @cached_property
    def _has_labelled_test(self) -> bool:
        return self._layout.test is not None and has_labels(self._layout.test, self.choice)

    def _labelled_test(self, layout: Layout) -> Place | None:
        """Or a test split that is all there is, which opening it will then explain."""
        is_alone = layout.train is None and layout.val is None
        return layout.test if layout.test is not None and (is_alone or has_labels(layout.test, self.choice)) else None

    def _open(self, place: Place | None) -> Split:
        assert place is not None, "a layout has at least one split"
        if place not in self._opened:
            images, missing = open_images(place, True, self.choice, self.class_names)
            self.bad_files.meet(missing, on_all_ranks=True)
            digests, indices = images.contents(self.decoder), np.arange(len(images))
            if digests is not None:
                self.bad_files.meet([each for each in digests if isinstance(each, BadImage)], on_all_ranks=True)
                indices = indices[[not isinstance(each, BadImage) for each in digests]]
            if not len(indices):
                raise InputError(
                    f"{place.path}: none of its pictures can be read. Check that this is the right folder."
                )
            self._check_names(images, is_training=place == self._layout.train)
            self._opened[place] = Split(images, indices, digests)
        return self._opened[place]

    def _check_names(self, images: ImageSet, is_training: bool) -> None:
        """Only for IDX files, whose labels are at hand."""
        if images.native_size is None or not (names := self.names_of(images)):
            return
        source, highest = "data.class_names" if self.class_names else "classes.txt", int(images.labels().max())
        problem = f"{display_path(images.origin)}: has labels up to {highest}, and {source} names {len(names)} classes."
        if highest >= len(names):
            raise InputError(f"{problem} Give a name for each label from 0.")
        if highest + 1 < len(names) and is_training:
            warn(f"{problem} Its first name, {names[0]}, is taken for label 0.")


def _refuse_overlap(training: Split, val: Split) -> None:
    first, second = training.images, val.images
    count = (
        first.shared_with(second)
        if first is not second and isinstance(first, StoredImages) and isinstance(second, StoredImages)
        else 0
    )
    if count:
        raise InputError(
            f"{first.origin}: {count:,} pictures are in both training and validation. Keep each on one side."
        )
    if training.groups is not None and val.groups is not None:
        shared = np.intersect1d(training.groups, val.groups)
        if count := int((shared >= 0).sum()):
            raise InputError(
                f"{training.images.origin}: {count:,} groups, such as patients, have pictures in both training and "
                "validation, so its scores would be too good. Keep each on one side, or rename the group's column."
            )
