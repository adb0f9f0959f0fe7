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
    shapes: list[tuple[int, ...]] = []
    with tempfile.TemporaryFile(dir=path.parent) as spool:

        def spill(batch: Mapping[str, Tensor]) -> None:
            if (found := layout()) is None or found.fields is None:
                raise InputError(
                    f"--out: {path.name} takes its coordinates from NetCDF or Zarr data. Give an .npz file."
                )
            shapes.append(tuple(batch["forecast"].shape))
            spool.write(batch["forecast"].float().cpu().numpy().tobytes())

        yield spill
        spool.flush()
        found = layout()
        assert found is not None and found.fields is not None
        fields = found.fields
        *members, leads, sites = shapes[0][1:]
        leading = {fields.time: fields.dataset[fields.time].to_numpy()}
        if fields.member in fields.dataset.dims and not (members and fields.shape[1] == 1):
            # An ensemble's own dimension takes the name member.
            name = "series" if members and fields.member == "member" else str(fields.member)
            leading = {name: fields.dataset[fields.member].to_numpy()} | leading
        leading |= {"member": np.arange(members[0])} if members else {}
        leading["lead"] = found.clock.step * np.arange(1, leads + 1)
        forecasts = np.memmap(spool, np.float32, "r").reshape(*map(len, leading.values()), sites)
        fields.write(path, {"": forecasts}, leading)
