"""``go ...``: KataGo's pipeline."""

from functools import partial
from importlib import import_module

from lightning_tasks.cli.groups import run_subcommand

# For each subcommand: the module with the function of its name, and what it does.
_SUBCOMMANDS = {
    "loop": ("loop", "teach a network from nothing: self-play, shuffle, train, export, gate, again"),
    "shuffle": ("shuffle", "mix a window of self-play rows, with the options of KataGo's shuffle.py"),
    "train": ("train", "train in a KataGo folder, with the flags of KataGo's train.py"),
    "export": ("networks", "write a checkpoint as the engine's model file"),
    "convert": ("networks", "write one of our checkpoints as KataGo's"),
    "match": ("networks", "play two networks against each other in the engine"),
}


def run(command: str, args: list[str]) -> None:
    """Hand over to a subcommand."""
    run_subcommand(command, args, {name: (partial(_run, name), about) for name, (_, about) in _SUBCOMMANDS.items()})


def _run(name: str, args: list[str]) -> None:
    getattr(import_module(f"{__name__}.{_SUBCOMMANDS[name][0]}"), name)(args)
