"""TFRecord shards as sota_imagenet writes them, read without TensorFlow."""

import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
from torch import Tensor

from lightning_tasks.core.console import display_path
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.file_kinds import refuse_other_kind
from lightning_tasks.core.files import reporting_read_errors
from lightning_tasks.datamodules.vision.decoding import Reader
from lightning_tasks.datamodules.vision.formats.base import COMPARED_BYTES, ImageSet
from lightning_tasks.storage.stores import BadFile, Folder, extension_of

MAX_RECORD_BYTES = 500_000_000
_SHARD = re.compile(r".*\.tfrec(ords?)?|.*-\d+-of-\d+", re.IGNORECASE)
# A record is its length and that length's checksum, then the data and its checksum.
_HEAD, _TAIL = 12, 4


class RecordImages(ImageSet):
    """Images in TFRecord shards.

    Each record is a ``tf.train.Example`` with image/encoded, image/class/label and perhaps image/filename.
    """

    def __init__(self, origin: Path, shards: Sequence[Path], labelled: bool) -> None:
        self.origin, self._shards, self._labelled = origin, list(shards), labelled
        offsets = [_indexed_offsets(shard) or _scanned_offsets(shard) for shard in shards]
        self._offsets = np.array([offset for part in offsets for offset in part], np.int64)
        self._shard_of = np.repeat(np.arange(len(shards)), [len(part) for part in offsets])
        if not len(self):
            raise InputError(f"{origin}: holds no records. Give the folder with the TFRecord shards.")

    def __len__(self) -> int:
        return len(self._offsets)

    def read(self, index: int, reader: Reader) -> tuple[Tensor, int]:
        data, label, _ = self._record(index)
        return reader(str(self._shards[self._shard_of[index]]), int(self._offsets[index]), data), label

    def data(self, index: int) -> bytes:
        return self._record(index)[0]

    def sizes(self) -> np.ndarray | None:
        if sum(shard.stat().st_size for shard in self._shards) > COMPARED_BYTES:
            return None
        return self._of_each(lambda index: len(self.data(index)))

    def name(self, index: int) -> str:
        return f"{display_path(self._shards[self._shard_of[index]])}#{self._record(index)[2] or index}"

    @cached_property
    def _labels(self) -> np.ndarray:  # type: ignore[override]
        return self._of_each(lambda index: self._record(index)[1])

    def _record(self, index: int) -> tuple[bytes, int, str]:
        shard, offset = self._shards[self._shard_of[index]], int(self._offsets[index])
        place = f"{display_path(shard)}, the record at byte {offset:,}"
        try:
            with shard.open("rb") as file:
                file.seek(offset)
                head = file.read(_HEAD)
                _verify(head[:-_TAIL], head[-_TAIL:], place)
                message = file.read(min(struct.unpack("<Q4x", head)[0], MAX_RECORD_BYTES))
                _verify(message, file.read(_TAIL), place)
            features = parse_example(message)
            data = bytes(features["image/encoded"])
            label = int(features["image/class/label"]) if self._labelled else 0
            if not 0 <= label < 2**31:
                raise ValueError(label)
            return data, label, bytes(features.get("image/filename", b"")).decode(errors="replace")
        except BadFile:
            raise
        except KeyError as error:
            raise BadFile(f"{place}: lacks the feature {error.args[0]}") from error
        except (OSError, ValueError, IndexError, TypeError, struct.error) as error:
            raise BadFile(f"{place}: is damaged") from error


def shards_at(path: Path) -> list[Path]:
    """Return the shards in a folder, or the file itself if it is named like one."""
    if not path.is_dir():
        return [path] if _SHARD.fullmatch(path.name) else []
    takes_all = path.name.lower().endswith("_records")
    return [
        path / name
        for name in Folder(path).entries("")[1]
        if _SHARD.fullmatch(name) or (takes_all and extension_of(name) not in (".txt", ".md", ".idx"))
    ]


def masked_checksum(data: bytes) -> bytes:
    """Return the CRC-32C of some bytes, rotated and offset as the format requires."""
    import google_crc32c

    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def _verify(data: bytes, stored: bytes, place: str) -> None:
    # Some writers leave it at zero.
    if stored not in (bytes(_TAIL), masked_checksum(data)):
        raise BadFile(f"{place}: is damaged, as its checksum shows")


def parse_example(message: bytes) -> dict[str, bytes | int]:
    """Return the first value of each feature of a ``tf.train.Example`` that holds bytes or integers."""
    from google.protobuf.message import DecodeError
    from tfrecord.example_pb2 import Example

    try:
        features = Example.FromString(message).features.feature
    except DecodeError as error:
        raise ValueError("not a protocol buffer") from error
    values = {name: feature.bytes_list.value or feature.int64_list.value for name, feature in features.items()}
    return {name: items[0] for name, items in values.items() if items}


def _indexed_offsets(shard: Path) -> list[int] | None:
    """Return the records' offsets from DALI's index, or None unless there is one that covers exactly this file."""
    index = shard.parent.with_name(shard.parent.name.removesuffix("_records") + "_indexes") / f"{shard.stem}.idx"
    with suppress(OSError, ValueError, IndexError):
        offsets, lengths = np.array(index.read_bytes().split(), np.int64).reshape(-1, 2).T
        if [0, *(offsets + lengths).tolist()] == [*offsets.tolist(), shard.stat().st_size]:
            return offsets.tolist()
    return None


def _scanned_offsets(shard: Path) -> list[int]:
    offsets, position = [], 0
    with reporting_read_errors(shard), shard.open("rb", buffering=0) as file:
        size = file.seek(0, 2)
        while position < size:
            file.seek(position)
            length = int.from_bytes(file.read(8), "little")
            if not 0 < length <= min(size - position - _HEAD - _TAIL, MAX_RECORD_BYTES):
                if not position:
                    refuse_other_kind(shard, "uncompressed TFRecord shards")
                raise InputError(
                    f"{shard}: at byte {position:,} it is cut short, or no uncompressed TFRecord file. "
                    "Copy it again, or move it out of the folder."
                )
            offsets.append(position)
            position += _HEAD + length + _TAIL
    return offsets
