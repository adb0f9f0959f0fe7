"""A workload's group of subcommands."""

from collections.abc import Callable, Mapping

from lightning_tasks.core.errors import InputError, suggest

Subcommand = tuple[Callable[[list[str]], None], str]  # what runs it, and what it does


def run_subcommand(group: str, args: list[str], subcommands: Mapping[str, Subcommand]) -> None:
    """Hand over to the one that the first argument names, or list them."""
    if not args or args[0] in ("-h", "--help"):
        width = max(map(len, subcommands)) + 3
        print(f"usage: lightning-tasks {group} COMMAND ...\n\ncommands:")
        print("\n".join(f"  {name:<{width}}{summary}" for name, (_, summary) in subcommands.items()))
    elif args[0] in subcommands:
        subcommands[args[0]][0](args[1:])
    else:
        raise InputError(f"{group} {args[0]}: unknown command. {suggest(args[0], subcommands)}")
