"""Finding the images that two splits share, so that none is scored which has been learnt or has chosen a checkpoint."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from lightning_tasks.core.console import display_path
from lightning_tasks.core.errors import InputError
from lightning_tasks.datamodules.splits import unseen_items
from lightning_tasks.datamodules.vision.image_set import COMPARED_BYTES, digest_of
from lightning_tasks.datamodules.vision.splits import Split
from lightning_tasks.storage.stores import BadFile

_NAME = {"train": "training", "val": "validation", "test": "test"}


def refuse_overlap(scored: Split, seen: Split, split: str, other: str) -> None:
    """Raise if two splits share a file, a row of their table or a group. ``split`` and ``other`` are their names."""
    first, second, both = seen.images, scored.images, f"both {_NAME[other]} and {_NAME[split]}"
    if first is not second and (count := first.shared_with(second)):
        raise InputError(f"{first.origin}: {count:,} images are in {both}. Keep each on one side.")
    if scored.groups is None or seen.groups is None:
        return
    if count := int((np.intersect1d(scored.groups, seen.groups) >= 0).sum()):
        raise InputError(
            f"{first.origin}: {count:,} groups, such as patients, have images in {both}, so the scores would be too "
            "good. Keep each on one side, or rename the group's column."
        )


def without_copies(scored: Split, seen: Split, split: str, other: str) -> Split:
    """``scored`` without its exact copies of the images of ``seen``. ``split`` and ``other`` are their names.

    Raises:
        InputError: If no image is left, or if a copy has its original's name, which shows that the splits are wrong.
    """
    own, theirs = _digests(scored, seen)
    originals = {digest: index for index, digest in theirs.items()}
    if not (copies := [index for index, digest in own.items() if digest in originals]):
        return scored
    if scored.images is not seen.images:
        copied = set(own.values())
        twins = [index for index, digest in theirs.items() if digest in copied]
        named = set(zip(seen.images.keys(np.array(twins)), map(theirs.get, twins), strict=True))
        keys = zip(copies, scored.images.keys(np.array(copies)), strict=True)
        if same := [index for index, key in keys if (key, own[index]) in named]:
            raise InputError(
                f"{display_path(seen.images.origin)}: {len(same):,} images such as {scored.images.name(same[0])} are "
                f"in both {_NAME[other]} and {_NAME[split]}, so the scores would be too good. Keep each on one side."
            )
    kept = unseen_items(map(own.get, scored.indices.tolist()), originals, split, other, "images")
    return replace(scored, indices=scored.indices[kept])


def _digests(first: Split, second: Split) -> list[dict[int, object]]:
    """For each split, the digests of those images that may have a copy in the other, by their index.

    Of a large set only the files whose size occurs in both are read, and if they are too many, a sample of those sizes.
    """
    splits = (first, second)
    if first.digests is not None and second.digests is not None:
        return [{index: (each.digests or ())[index] for index in each.indices.tolist()} for each in splits]
    if (seen_sizes := second.images.sizes()) is None:
        return [{}, {}]
    if (scored_sizes := seen_sizes if first.images is second.images else first.images.sizes()) is None:
        return [{}, {}]
    sizes = [scored_sizes[first.indices], seen_sizes[second.indices]]
    shared = np.intersect1d(*sizes)
    total = sum(int(each[np.isin(each, shared)].sum()) for each in sizes)
    shared = shared[:: max(math.ceil(total / COMPARED_BYTES), 1)]
    found: list[dict[int, object]] = [{}, {}]
    for each, own_sizes, digests in zip(splits, sizes, found, strict=True):
        for index in each.indices[np.isin(own_sizes, shared)].tolist():
            with suppress(BadFile):  # reported when the image is wanted
                digests[index] = digest_of(each.images.data(index) or b"")
    return found
