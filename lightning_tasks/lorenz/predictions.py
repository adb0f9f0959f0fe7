"""What ``predict`` writes: NumPy arrays, or NetCDF with the input's coordinates."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from torch import Tensor

from lightning_tasks.core.errors import InputError
from lightning_tasks.datamodules.lorenz.layout import Layout
from lightning_tasks.storage.arrays import writing_arrays


@contextmanager
def writing_forecasts(
    path: Path, layout: Callable[[], Layout | None]
) -> Iterator[Callable[[Mapping[str, Tensor]], None]]:
    """Yield a function that takes each batch's forecasts, and write them as NetCDF or as NumPy arrays.

    ``layout`` is called once the data has been read. The forecasts wait on the disk, and not in memory.
    """
    if path.suffix.lower() != ".nc":
        with writing_arrays(path) as append:
            yield append
        return
    with tempfile.TemporaryFile(dir=path.parent) as spool:

        def spill(batch: Mapping[str, Tensor]) -> None:
            if (found := layout()) is None or found.fields is None:
                raise InputError(
                    f"--out: {path.name} takes its coordinates from NetCDF or Zarr data. Give an .npz file."
                )
            spool.write(batch["forecast"].float().cpu().numpy().tobytes())

        yield spill
        spool.flush()
        found = layout()
        assert found is not None and found.fields is not None
        fields = found.fields
        members, snapshots, sites = fields.shape
        forecasts = np.memmap(spool, np.float32, "r").reshape(members, snapshots, -1, sites)
        dimensions = [name for name in (fields.member, fields.time) if name in fields.dataset.dims]
        leading = {name: fields.dataset[name].to_numpy() for name in dimensions}
        leading["lead"] = found.clock.step * np.arange(1, forecasts.shape[2] + 1)
        fields.write(path, {"": forecasts if len(leading) == 3 else forecasts[0]}, leading)
