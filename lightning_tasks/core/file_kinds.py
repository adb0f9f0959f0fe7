"""Telling the user what a file is, when it is not of a kind that is read."""

from contextlib import suppress
from pathlib import Path

from lightning_tasks.core.errors import InputError

_HEAD_BYTES = 65536
# puremagic does not know the formats of our users' fields, and takes any zip file for a Word document.
_SIGNATURES = {
    b"PK\x03\x04": "ZIP",
    b"GRIB": "GRIB",
    b"BUFR": "BUFR",
    b"CDF\x01": "NetCDF",
    b"CDF\x02": "NetCDF",
    b"CDF\x05": "NetCDF",
    b"\x89HDF": "NetCDF-4 or HDF5",
    b"\x93NUMPY": "NumPy",
    b"PAR1": "Parquet",
}


def kind_of(head: bytes) -> str | None:
    """Return the format of a file that begins with these bytes, such as ``JPEG``, if it has a signature."""
    import puremagic

    for signature, name in _SIGNATURES.items():
        if head.startswith(signature):
            return name
    if head[4:10] == b'\0\0\0\0{"':  # the length of its JSON header comes first
        return "safetensors"
    with suppress(puremagic.PureError, ValueError, IndexError):
        match = puremagic.magic_string(head)[0]
        # A signature of two bytes is often the start of a plain text.
        if match.mime_type not in ("", "text/plain") and (len(match.byte_match) > 2 or b"\0" in head):
            return "JPEG" if match.mime_type == "image/jpeg" else match.extension.removeprefix(".").upper()
    return None


def refuse_other_kind(path: Path | str, reads: str, raw: bytes | None = None, expected: tuple[str, ...] = ()) -> None:
    """After reading has failed, raise an error that names the file's real format, if that is known and wrong.

    Args:
        path: The file.
        reads: What is read in this place. It completes "Give ...".
        raw: The file's bytes or its first ones, if they are at hand.
        own: The kinds that are read here, as ``kind_of`` names them. Such a file is damaged, and not of another kind.

    Raises:
        InputError: Which names the file's kind beside what is read.
    """
    if raw is None:
        with suppress(OSError), Path(path).open("rb") as file:
            raw = file.read(_HEAD_BYTES)
    if raw and (kind := kind_of(raw[:_HEAD_BYTES])) and kind not in expected:
        raise InputError(f"{path}: is in the {kind} format, which is not read here. Give {reads}.")
