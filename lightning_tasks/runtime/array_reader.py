"""Arrays of numbers from a user's .npy or .npz file, without unpickling and with a bound on their size."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from lightning_tasks.runtime.errors import InputError


def read_arrays(path: Path, max_values: int) -> dict[str, np.ndarray]:
    """The members of an .npz file by name, or an .npy file's one array under the file's stem."""
    with reading_arrays(path, "a NumPy file", "Copy it again, or write it with numpy.save or numpy.savez"):
        with path.open("rb") as file:
            if file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
                return {path.stem: _read_numbers(file, str(path), max_values)}
        arrays: dict[str, np.ndarray] = {}
        with zipfile.ZipFile(path) as archive:
            for member in archive.namelist():
                name, room = member.removesuffix(".npy"), max_values - sum(array.size for array in arrays.values())
                with archive.open(member) as inner:
                    arrays[name] = _read_numbers(inner, f"{path}: {name}", room)
        return arrays


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and type of the array that a file starts with."""
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read(file)
    return shape, dtype


@contextmanager
def reading_arrays(path: Path, kind: str, remedy: str) -> Iterator[None]:
    """Turn the many ways in which a block can fail on a file into one line."""
    try:
        yield
    except InputError:
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path and its permissions.") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, KeyError, RuntimeError, TokenError) as error:
        raise InputError(f"{path}: cut short, damaged or not {kind}. {remedy}.") from error


def _read_numbers(file: IO[bytes], place: str, max_values: int) -> np.ndarray:
    file.seek(0)
    shape, dtype = read_header(file)
    if dtype.kind not in "iuf":
        held = "ragged rows or Python objects" if dtype.hasobject else f"values of type {dtype}"
        raise InputError(f"{place}: holds {held}. Save plain real numbers, with rows of one length.")
    if math.prod(shape) > max_values:
        raise InputError(f"{place}: of shape {shape} is past the limit of {max_values:,} values. Give a part of it.")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)
