"""``go export``, ``go convert`` and ``go match``."""

from lightning_tasks.go.engine import Engine, available_cores
from lightning_tasks.go.match import Match
from lightning_tasks.settings.flags import Flags, path, whole_number

_SOURCE = "a checkpoint, ours or KataGo's, or a run folder"


def export(args: list[str]) -> None:
    flags = Flags("go export", "Write a network as the model file that KataGo's engine plays with.")
    flags.add_argument("checkpoint", type=path, help=_SOURCE)
    flags.add_argument("out", type=path, help="the file to write, ending in .bin.gz")
    flags.flag("name", str, "the name that the engine shows (default: from the file's)")
    flags.flag("weights", str, "default: the averaged ones if they were ever updated", choices=["averaged", "live"])
    flags.flag("as-version", whole_number, "15 writes a version 14 network in the later layout")
    given = flags.read(args)

    from lightning_tasks.api.go.networks import export_network

    export_network(given.checkpoint, given.out, given.name, given.weights, given.as_version)


def convert(args: list[str]) -> None:
    flags = Flags("go convert", "Write a checkpoint in KataGo's form, with its optimiser, average and counters.")
    flags.add_argument("checkpoint", type=path, help=_SOURCE)
    flags.add_argument("out", type=path, help="the file to write, ending in .ckpt")
    given = flags.read(args)

    from lightning_tasks.api.go.networks import convert_checkpoint

    convert_checkpoint(given.checkpoint, given.out)


def match(args: list[str]) -> None:
    flags = Flags("go match", "Play two networks in KataGo's engine, and print the result from the first one's side.")
    flags.add_argument("a", type=path, metavar="A", help=f"a model file, or {_SOURCE}")
    flags.add_argument("b", type=path, metavar="B", help="the same, or `untrained` for A's network before training")
    flags.flag("games", whole_number, "how many to play", 100)
    flags.flag("visits", whole_number, "for each move of both players", 32)
    flags.flag("board-size", whole_number, "the board's edge", 9)
    flags.flag("komi", float, "default: a fair one for the board")
    flags.flag("out", path, "the folder for the game records", "matches")
    add_engine_flags(flags)
    given = flags.read(args)
    rules = Match(given.games, given.visits, given.board_size, given.komi, given.threads)
    engine = Engine(given.katago)

    from lightning_tasks.api.go.networks import play_match

    play_match(engine, rules, given.a, given.b, given.out)


def add_engine_flags(flags: Flags) -> None:
    flags.flag("katago", path, "the engine (default: katago on PATH)")
    flags.flag("threads", whole_number, "the cores that the engine may use", available_cores())
