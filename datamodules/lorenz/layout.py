"""What a flat state's numbers stand for."""

from dataclasses import dataclass, field

from lightning_tasks.datamodules.lorenz.clock import Clock
from lightning_tasks.datamodules.lorenz.grid import Grid
from lightning_tasks.datamodules.lorenz.gridded import Fields


@dataclass(frozen=True)
class Layout:
    """``site_names`` are a table's header, and ``fields`` the variables of a NetCDF or Zarr file."""

    grid: Grid
    clock: Clock = field(default_factory=Clock)
    site_names: list[str] | None = None
    fields: Fields | None = None

    @property
    def variables(self) -> dict[str, slice]:
        """The sites of each, by name. Their units may differ, so they are scored apart."""
        if self.fields is not None:
            return self.fields.sites_of()
        points, count = self.grid.points, self.grid.variables
        names = self.site_names if self.site_names and points == 1 else [f"variable {n}" for n in range(count)]
        return {name: slice(n * points, (n + 1) * points) for n, name in enumerate(names)}
