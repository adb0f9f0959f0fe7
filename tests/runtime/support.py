"""Accidents that tests bring about."""

import resource
import signal
from pathlib import Path

from lightning.pytorch import Callback


class Signals(Callback):
    """Sends a signal to one rank in the middle of a step, unless the file ``no-signal`` exists."""

    def __init__(self, name: str, rank: int = 0, step: int = 2):
        self.name, self.rank, self.step = name, rank, step

    def on_before_backward(self, trainer, module, loss):
        if (trainer.global_rank, trainer.global_step) == (self.rank, self.step) and not Path("no-signal").exists():
            signal.raise_signal(signal.Signals[self.name])


def signalling(name, rank=0):
    arguments = f"{{name: {name}, rank: {rank}}}"
    return f"--trainer.callbacks=[{{class_path: {__name__}.Signals, init_args: {arguments}}}]"


def with_file_size_limit(limit, target, *args):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    return target(*args)
