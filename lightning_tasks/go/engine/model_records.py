"""The records of an engine file, in PyTorch's layouts. They are found by position, as old files have other names."""

import gzip
import math
import re
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import reporting_read_errors
from lightning_tasks.go.architecture import MAX_CHANNELS
from lightning_tasks.go.layers.norms import RMS_EPSILON

MAX_BYTES = 2**31  # unpacked; the largest kind has 0.9 GB
_TOKEN = re.compile(rb"\s{0,1000}(\S{1,1000})")
_BINARY = re.compile(rb"\s{0,1000}@BIN@")
_LONGEST_NUMBER = 64  # in a text file, with the space after it


class Records:
    """Reads a file's records in turn. Each method raises an InputError that names the file and the place."""

    def __init__(self, path: Path) -> None:
        self.path, self._at, self._name = path, 0, "its header"
        with reporting_read_errors(path), (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            try:
                self._data = file.read(MAX_BYTES + 1)
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise self.damaged(f"it cannot be unpacked: {error}") from error
        if len(self._data) > MAX_BYTES:
            raise InputError(f"{path}: unpacks to more than {MAX_BYTES >> 30} GiB. Give a smaller network.")

    def damaged(self, problem: str) -> InputError:
        return InputError(f"{self.path}: not a whole KataGo model file ({problem}). Download or export it again.")

    def unsupported(self, problem: str) -> InputError:
        return InputError(f"{self.path}: {problem}, which cannot be trained here. Give another network.")

    def token(self) -> str:
        if not (found := _TOKEN.match(self._data, self._at)):
            raise self.damaged(f"it ends in {self._name}")
        self._at = found.end()
        return found[1].decode("ascii", "replace")

    def name(self) -> None:
        self._name = ascii(self.token()[:80])

    def number(self) -> float:
        token = self.token()
        with suppress(ValueError):
            if math.isfinite(number := float(token)):
                return number
        raise self.damaged(f"{self._name} has {token[:20]!a} in place of a number")

    def count(self, at_least: int = 1, at_most: int = 3 * MAX_CHANNELS) -> int:
        if not ((number := self.number()).is_integer() and at_least <= number <= at_most):
            raise self.damaged(f"{self._name} has {number:g} in place of a count from {at_least} to {at_most}")
        return int(number)

    def flag(self) -> bool:
        return bool(self.count(0, 1))

    def expect(self, what: str, *numbers: float) -> None:
        for number in numbers:
            if (found := self.number()) != number:
                raise self.unsupported(f"{self._name} has {found:g} in place of {number:g} among its {what}")

    def floats(self, *shape: int) -> Tensor:
        count = math.prod(shape)
        if 2 * count > len(self._data) - self._at:
            raise self.damaged(f"it ends in {self._name}")
        try:
            if binary := _BINARY.match(self._data, self._at):
                values, self._at = np.frombuffer(self._data, "<f4", count, binary.end()), binary.end() + 4 * count
            else:
                text = self._data[self._at : self._at + _LONGEST_NUMBER * count]
                words = text.split(None, count)
                self._at += len(text) - len(b"".join(words[count:]))
                values = np.fromiter(map(float, words), np.float64, count)
        except ValueError as error:
            raise self.damaged(f"{self._name} lacks some of its {count:,} numbers") from error
        tensor = torch.tensor(values).float().view(shape)
        if not tensor.isfinite().all():
            raise self.damaged(f"{self._name} has numbers that are not finite")
        return tensor

    def conv(self) -> Tensor:
        self.name()
        shape = [self.count() for _ in range(4)]
        self.expect("dilations", 1, 1)
        return self.floats(*shape).permute(3, 2, 0, 1).contiguous()

    def matrix(self) -> Tensor:
        self.name()
        return self.floats(self.count(), self.count()).T.contiguous()

    def bias(self) -> Tensor:
        self.name()
        return self.floats(self.count())

    def norm(self) -> tuple[Tensor, Tensor]:
        """Read a norm as a factor and an offset, each (1, C, 1, 1). This freezes a batch norm's statistics."""
        self.name()
        width, epsilon, has_scale, has_offset = self.count(), self.number(), self.flag(), self.flag()
        mean, variance = self.floats(width).double(), self.floats(width).double()
        factor = (self.floats(width) if has_scale else 1) / (variance + epsilon).sqrt()
        offset = (self.floats(width) if has_offset else 0) - mean * factor
        return factor.float().view(1, -1, 1, 1), offset.float().view(1, -1, 1, 1)

    def rms_width(self) -> int:
        """Read the start of an RMS norm's record, and return its width."""
        self.name()
        width = self.count()
        self.expect("settings", RMS_EPSILON)
        return width

    def end(self) -> None:
        if self._data[self._at :].strip():
            raise self.damaged(f"more follows after {self._name}")
