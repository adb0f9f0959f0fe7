"""What loader workers need: to outlive a signal to the whole job until the run has saved, and to be spawned."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self


@dataclass
class OutliveSignals:
    """A ``worker_init_fn`` around the loader's own. Schedulers and terminals signal every process of a job."""

    wrapped: Callable[[int], None] | None = None

    def __call__(self, worker: int) -> None:
        if sys.platform == "linux":
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            _obey_only_parent()
        elif sys.platform == "darwin":  # which does not say who sent a signal
            os.setpgrp()
        if self.wrapped is not None:
            self.wrapped(worker)


def _obey_only_parent() -> None:
    """End on SIGTERM only if the parent sent it. It cannot be ignored, as a loader ends its workers with it."""
    parent = os.getppid()

    def wait() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait, daemon=True).start()


class LeftBehind:
    """An iterator of batches that is empty once pickled.

    Where workers are spawned, a dataset that refers to its DataModule takes the whole Trainer to them.
    """

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def __reduce__(self) -> tuple[Any, ...]:
        return iter, ((),)
