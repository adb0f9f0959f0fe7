"""Writing an npz file, also batch by batch, so that its size is bounded by the disk and not by memory."""

import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from torch import Tensor

from lightning_tasks.runtime.files import replacing


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> Path:
    """Replace a file with arrays that are all at hand."""
    with replacing(path) as file:
        np.savez(file, **arrays)
    return path


@contextmanager
def writing_arrays(path: Path) -> Iterator[Callable[[Mapping[str, Tensor]], None]]:
    """Yield a function that appends rows to named arrays. The file appears, whole, when the block ends."""
    spools: dict[str, IO[bytes]] = {}
    headers: dict[str, dict[str, Any]] = {}
    with ExitStack() as stack:

        def append(batch: Mapping[str, Tensor]) -> None:
            for name, tensor in batch.items():
                array = tensor.cpu().contiguous().numpy()
                if name not in spools:
                    spools[name] = stack.enter_context(tempfile.TemporaryFile(dir=path.parent))
                rows = len(array) + (headers[name]["shape"][0] if name in headers else 0)
                descr = npy.dtype_to_descr(array.dtype)
                headers[name] = {"descr": descr, "fortran_order": False, "shape": (rows, *array.shape[1:])}
                spools[name].write(array.tobytes())

        yield append
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            for name, spool in spools.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array_header_1_0(member, headers[name])
                    spool.seek(0)
                    shutil.copyfileobj(spool, member)
