"""The ``go`` commands, and the flags of ``export``, ``convert`` and ``match``. No torch is imported."""

import math

from lightning_tasks.core import checks
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import absolute
from lightning_tasks.go.architecture import LOGIT_BOUND_LIMIT
from lightning_tasks.go.commands.games import play, sgf
from lightning_tasks.go.commands.loop_flags import loop
from lightning_tasks.go.commands.shuffle import shuffle
from lightning_tasks.go.commands.train import LEFT_OUT, train
from lightning_tasks.go.engine.match import GTP, Match
from lightning_tasks.go.engine.process import Engine
from lightning_tasks.settings.flags import Flags, path, whole_number

_SOURCE = "A checkpoint of ours or of KataGo, an engine file, or a run folder."


def export(args: list[str]) -> None:
    epilog = "The flags from --checkpoint on are those of KataGo's export_model_pytorch.py."
    flags = Flags("go export", "Write a network as the model file that KataGo's engine plays with.", epilog)
    flags.add_argument("source", nargs="?", type=path, metavar="CHECKPOINT", help=_SOURCE)
    flags.add_argument("out", nargs="?", type=path, metavar="OUT", help="The file to write, ending in .bin.gz.")
    flags.flag("name", str, "The name that the engine shows. The default comes from the file's name.")
    flags.flag(
        "weights", str, "The default is the averaged weights, if they were ever updated.", choices=["averaged", "live"]
    )
    flags.flag("as-version", whole_number, "Give 15 to write a version 14 network in the later layout.")
    flags.flag("checkpoint", path, "The checkpoint, in place of the argument CHECKPOINT.")
    flags.flag("export-dir", path, "In place of OUT, write the live weights as PREFIX.bin here, with metadata.json.")
    flags.flag("filename-prefix", str, "The PREFIX of the file in --export-dir.", "model")
    flags.flag("model-name", str, "Another name of --name.", dest="name")
    flags.flag("use-swa", bool, "With --export-dir, write the averaged weights if they were ever updated.")
    flags.flag("export-14-as-15", bool, "This is equivalent to --as-version 15.")
    flags.flag(
        "attn-logit-bound-limit", float, "Refuse a network whose attention logits could exceed this.", LOGIT_BOUND_LIMIT
    )
    flags.flag("ignore-attn-logit-bound", bool, "Export a network even if its attention logits could be too large.")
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
        with_metadata=given.export_dir is not None,
        as_version=15 if given.export_14_as_15 else given.as_version,
        logit_limit=math.inf if given.ignore_attn_logit_bound else limit,
    )


def convert(args: list[str]) -> None:
    flags = Flags("go convert", "Write a checkpoint in KataGo's form, with its optimiser, average and counters.")
    flags.add_argument("checkpoint", type=path, help=_SOURCE)
    flags.add_argument("out", type=path, help="The file to write, ending in .ckpt.")
    given = flags.read(args)

    from lightning_tasks.go.commands.networks import convert_checkpoint

    convert_checkpoint(given.checkpoint, given.out)


def match(args: list[str]) -> None:
    flags = Flags("go match", "Play two networks or GTP programs, and print the result from the first one's side.")
    flags.add_argument("a", type=path, metavar="A", help=f"{_SOURCE} Give any other program as 'gtp:COMMAND'.")
    flags.add_argument(
        "b", type=path, metavar="B", help="The opponent, given like A. `untrained` is A with initial weights."
    )
    flags.flag(
        "board-size", whole_number, "The edge length of the board. The default is the one that A and B trained on."
    )
    flags.flag("out", path, "The folder for the game records.", "matches")
    flags.declare(Match, "games", "visits", "komi", "katago", "threads")
    given = flags.read(args)
    rules = flags.config(Match, given)
    engine = None if given.a.startswith(GTP) and given.b.startswith(GTP) else Engine(rules.katago)

    from lightning_tasks.go.commands.networks import board_size_for, play_match

    if given.board_size is None and (size := board_size_for([given.a, given.b])):
        rules = flags.config(Match, given, board_size=size)
    play_match(engine, rules, given.a, given.b, given.out)


SUBCOMMANDS = {
    "loop": (loop, "train a network on its own games: self-play, shuffle, train, export and gate, in a loop"),
    "shuffle": (shuffle, "mix a window of self-play rows, with the options of KataGo's shuffle.py"),
    "train": (train, "train in a KataGo folder, with the flags of KataGo's train.py"),
    "export": (export, "write a checkpoint as the engine's model file"),
    "convert": (convert, "write one of our checkpoints as KataGo's"),
    "match": (match, "play two networks, or a network and any GTP program, against each other"),
    "play": (play, "be a GTP engine for any Go program, from a run or a model file"),
    "sgf": (sgf, "turn SGF games into training rows"),
}
