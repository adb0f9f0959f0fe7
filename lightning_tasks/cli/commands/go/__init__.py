"""``go ...``: KataGo's pipeline."""

from importlib import import_module

from lightning_tasks.runtime.errors import InputError, suggest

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
    if not args or args[0] in ("-h", "--help"):
        print("usage: lightning-tasks go COMMAND ...\n\ncommands:")
        print("\n".join(f"  {name:<10}{summary}" for name, (_, summary) in _SUBCOMMANDS.items()))
    elif args[0] in _SUBCOMMANDS:
        getattr(import_module(f"{__name__}.{_SUBCOMMANDS[args[0]][0]}"), args[0])(args[1:])
    else:
        raise InputError(f"go {args[0]}: unknown command. {suggest(args[0], _SUBCOMMANDS)}")
