"""What a task hands to ``export``."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class Exportable:
    """A network that runs without this package once it is traced.

    Args:
        module: Takes the inputs in order, and returns one tensor or a tuple of them.
        inputs: Examples by name. Their first dimension is the batch, of at least two, and stays free in the export.
        outputs: The outputs' names.
        weights: The bare weights, under the names that the network's own state dict gives them.
        description: Plain values that a user of the export needs, such as class names and preprocessing.
        free_axes: For an input, the names of further dimensions that stay free.
    """

    module: nn.Module
    inputs: dict[str, Tensor]
    outputs: tuple[str, ...]
    weights: dict[str, Tensor]
    description: dict[str, Any]
    free_axes: dict[str, dict[int, str]] = field(default_factory=dict)

    def axes(self, name: str) -> dict[int, str]:
        """An input's free dimensions, with their names."""
        return {0: "batch"} | self.free_axes.get(name, {})
