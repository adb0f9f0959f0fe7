"""Showing things in a Jupyter cell. IPython is imported only there."""

import sys
from typing import Any


def in_notebook() -> bool:
    """Whether what is printed goes to a cell."""
    return type(sys.stdout).__module__.startswith(("ipykernel", "google.colab"))


class CellLine:
    """A file for a progress bar. It is one output that is rewritten, so a saved notebook keeps no trace of the bar."""

    def __init__(self) -> None:
        from IPython.display import display

        self._output: Any = display({"text/plain": ""}, raw=True, display_id=True)

    def write(self, text: str) -> None:
        if text := text.strip("\r"):
            self._output.update({"text/plain": text.rstrip()}, raw=True)

    def flush(self) -> None:
        """Each write is sent at once."""
