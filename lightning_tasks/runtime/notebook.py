"""Showing things in a Jupyter cell. IPython is imported only there."""

import sys
from multiprocessing import parent_process
from typing import Any


def in_notebook() -> bool:
    """Whether this process can display in a cell. The ranks that ``ddp_notebook`` forks can only print."""
    return type(sys.stdout).__module__.startswith(("ipykernel", "google.colab")) and parent_process() is None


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
