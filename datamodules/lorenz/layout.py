"""What a flat state's numbers stand for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_tasks.core.errors import InputError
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

    def outline(self) -> dict[str, Any]:
        """What a file says of its sites, as plain values."""
        told: dict[str, Any] = {} if self.fields is None else self.fields.outline()
        told |= {"snapshots in a day or year": float(f"{self.clock.period:.3g}")} if self.clock.period else {}
        return told | ({"columns": self.site_names} if self.site_names else {})

    def refuse_unlike(self, trained_on: Mapping[str, Any], origin: str | None) -> None:
        """Of two outlines, what only one tells does not count. Nor do other names, unless one has changed its place."""
        for aspect, own in self.outline().items():
            other = trained_on.get(aspect, own)
            if aspect == "columns":
                places = {name: place for place, name in enumerate(other)}
                if moved := [
                    name for place, name in enumerate(own) if places.get(name, place) != place and own != other
                ]:
                    raise InputError(
                        f"{origin}: its column {moved[0]!r} is not where it was in training. Move it there."
                    )
            elif abs(own / other - 1) > 0.1 if isinstance(own, float) else own != other:
                raise InputError(f"{origin}: its {aspect}: {own}; in training: {other}. Give data like that.")
