"""The ``go`` commands, and the flags of ``loop``, ``export``, ``convert`` and ``match``. No torch is imported."""

import math

from lightning_tasks.core import checks
from lightning_tasks.core.cores import available_cores
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import absolute
from lightning_tasks.go.commands.games import play, sgf
from lightning_tasks.go.commands.shuffle import shuffle
from lightning_tasks.go.commands.train import LEFT_OUT, train
from lightning_tasks.go.engine import Engine
from lightning_tasks.go.match import GTP, Match
from lightning_tasks.go.selfplay import SelfPlay
from lightning_tasks.settings.flags import Flags, path, whole_number

_BOARD_SIZE = 7
_SOURCE = "a checkpoint, ours or KataGo's, an engine file, or a run folder"


def export(args: list[str]) -> None:
    epilog = "The flags from --checkpoint on are those of KataGo's export_model_pytorch.py."
    flags = Flags("go export", "Write a network as the model file that KataGo's engine plays with.", epilog)
    flags.add_argument("source", nargs="?", type=path, metavar="CHECKPOINT", help=_SOURCE)
    flags.add_argument("out", nargs="?", type=path, metavar="OUT", help="the file to write, ending in .bin.gz")
    flags.flag("name", str, "the name that the engine shows (default: from the file's)")
    flags.flag("weights", str, "default: the averaged ones if they were ever updated", choices=["averaged", "live"])
    flags.flag("as-version", whole_number, "15 writes a version 14 network in the later layout")
    flags.flag("checkpoint", path, "in place of CHECKPOINT")
    flags.flag("export-dir", path, "in place of OUT: write PREFIX.bin and metadata.json here, with the live weights")
    flags.flag("filename-prefix", str, "that PREFIX", "model")
    flags.flag("model-name", str, "the same as --name", dest="name")
    flags.flag("use-swa", bool, "with --export-dir, the averaged weights if they were ever updated")
    flags.flag("export-14-as-15", bool, "the same as --as-version 15")
    flags.flag("attn-logit-bound-limit", float, "refuse a network whose attention logits could exceed this", 25_000)
    flags.flag("ignore-attn-logit-bound", bool, "export it all the same")
    flags.refused = dict.fromkeys(("export-15-or-16-as-17", "export-random-initialized-model"), LEFT_OUT)
    given = flags.read(args)
    if given.checkpoint is not None and given.out is None:  # so that a lone path is OUT
        given.source, given.out = None, given.source
    if (given.source is None) == (given.checkpoint is None) or (given.out is None) == (given.export_dir is None):
        raise InputError("go export: give CHECKPOINT or --checkpoint, and OUT or --export-dir. See --help.")
    limit = checks.number("--attn-logit-bound-limit", given.attn_logit_bound_limit, above=0)

    from lightning_tasks.go.commands.networks import export_network

    export_network(
        given.source or given.checkpoint,
        given.out or absolute(given.export_dir) / f"{given.filename_prefix}.bin",
        given.name,
        given.weights or ("live" if given.export_dir and not given.use_swa else None),
        15 if given.export_14_as_15 else given.as_version,
        math.inf if given.ignore_attn_logit_bound else limit,
        with_metadata=given.export_dir is not None,
    )


def convert(args: list[str]) -> None:
    flags = Flags("go convert", "Write a checkpoint in KataGo's form, with its optimiser, average and counters.")
    flags.add_argument("checkpoint", type=path, help=_SOURCE)
    flags.add_argument("out", type=path, help="the file to write, ending in .ckpt")
    given = flags.read(args)

    from lightning_tasks.go.commands.networks import convert_checkpoint

    convert_checkpoint(given.checkpoint, given.out)


def match(args: list[str]) -> None:
    flags = Flags("go match", "Play two networks or GTP programs, and print the result from the first one's side.")
    flags.add_argument("a", type=path, metavar="A", help=f"{_SOURCE}; or any program as 'gtp:COMMAND'")
    flags.add_argument("b", type=path, metavar="B", help="the same, or `untrained` for A's network before training")
    flags.flag("games", whole_number, "how many to play", 100)
    flags.flag("visits", whole_number, "for each move of a network", 32)
    flags.flag("board-size", whole_number, "the board's edge", 9)
    flags.flag("komi", float, "default: a fair one for the board")
    flags.flag("out", path, "the folder for the game records", "matches")
    _add_engine_flags(flags)
    given = flags.read(args)
    rules = Match(given.games, given.visits, given.board_size, given.komi, given.threads)
    engine = None if given.a.startswith(GTP) and given.b.startswith(GTP) else Engine(given.katago)

    from lightning_tasks.go.commands.networks import play_match

    play_match(engine, rules, given.a, given.b, given.out)


def loop(args: list[str]) -> None:
    """Run the loop, or go on with it."""
    flags = Flags(
        "go loop",
        "Teach a network from nothing: self-play, shuffle, train, export and gate, again and again. "
        "Run the same command again to go on after a stop.",
        "Training follows go-sgd.yaml, and settings such as --model.kind b4c32-fbrng go on top of that.",
    )
    flags.add_argument("dir", type=path, metavar="DIR", help="the base folder")
    flags.flag("generations", whole_number, "how many networks to train in all", 16)
    flags.flag("board-size", whole_number, f"the board's edge (default: the folder's, else {_BOARD_SIZE})")
    flags.flag("games", whole_number, "self-play games in each generation", 160)
    flags.flag("visits", whole_number, "for each move, in self-play and in matches", 24)
    flags.flag("min-rows", whole_number, "the smallest window of rows to train on", 6000)
    flags.flag("samples-per-generation", whole_number, "rows to train on in each generation", 24_000)
    flags.flag("gate-games", whole_number, "games in which a new network must match the best one", 40)
    flags.flag("final-games", whole_number, "games of the best network against the first, at the end", 100)
    flags.flag("time-limit", str, "begin no further stage after this long: seconds, 90m, 12h or HH:MM:SS")
    _add_engine_flags(flags)
    settings: list[tuple[str, str]] = []
    given = flags.read(args, settings)
    engine, base = Engine(given.katago), absolute(given.dir)

    from lightning_tasks.datamodules.go.window import WindowRule
    from lightning_tasks.go.commands.loop import Loop, LoopPlan
    from lightning_tasks.go.commands.loop_record import LoopRecord
    from lightning_tasks.runtime.stop_requests import seconds_in

    earlier = LoopRecord.read(base / "loop.json")
    if earlier is not None and given.board_size not in (None, earlier.board_size):
        raise InputError(f"--board-size: the loop in {given.dir} plays on {earlier.board_size}. Choose another folder.")
    size = given.board_size if given.board_size is not None else _BOARD_SIZE if earlier is None else earlier.board_size
    plan = LoopPlan(
        SelfPlay(given.games, given.visits, size, given.threads),
        Match(given.gate_games, given.visits, size, threads=given.threads),
        # The growth of the window is that of KataGo's scripts.
        WindowRule(given.min_rows, expand_window_per_row=0.4, taper_window_exponent=0.65),
        given.generations,
        given.samples_per_generation,
        given.final_games,
        None if given.time_limit is None else seconds_in("--time-limit", given.time_limit),
        settings,
    )
    Loop(base, engine, plan, ["lightning-tasks", "go", "loop", *args]).run()


def _add_engine_flags(flags: Flags) -> None:
    flags.flag("katago", path, "the engine (default: katago on PATH)")
    flags.flag("threads", whole_number, "the cores that the engine may use", available_cores())


SUBCOMMANDS = {
    "loop": (loop, "teach a network from nothing: self-play, shuffle, train, export, gate, again"),
    "shuffle": (shuffle, "mix a window of self-play rows, with the options of KataGo's shuffle.py"),
    "train": (train, "train in a KataGo folder, with the flags of KataGo's train.py"),
    "export": (export, "write a checkpoint as the engine's model file"),
    "convert": (convert, "write one of our checkpoints as KataGo's"),
    "match": (match, "play two networks, or a network and any GTP program, against each other"),
    "play": (play, "be a GTP engine for any Go program, from a run or a model file"),
    "sgf": (sgf, "turn SGF games into training rows"),
}
