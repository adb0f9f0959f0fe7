"""The ``go`` commands, apart from ``train``. Torch is imported only once their flags have been read."""

import math
from argparse import Namespace
from pathlib import Path

from lightning_tasks.core import checks
from lightning_tasks.core.config import setting
from lightning_tasks.core.console import warn
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.core.file_kinds import refuse_other_kind
from lightning_tasks.core.files import absolute
from lightning_tasks.datamodules.go.sgf.conversion import Converter
from lightning_tasks.datamodules.go.sgf.records import record_files
from lightning_tasks.datamodules.go.sgf.rules import EngineRuleName
from lightning_tasks.datamodules.go.shuffler import Shuffler
from lightning_tasks.datamodules.go.window import Listing, WindowRule, mtimes_look_lost
from lightning_tasks.go.architecture import LOGIT_BOUND_LIMIT
from lightning_tasks.go.commands.play import play_network
from lightning_tasks.go.commands.train import LEFT_OUT, train
from lightning_tasks.go.engine.games import GTP, Match
from lightning_tasks.go.engine.process import PUBLISHED_NETWORKS, Engine, EngineConfig, gtp_settings
from lightning_tasks.go.loop_config import LoopConfig
from lightning_tasks.go.loop_record import RECIPE, LoopRecord
from lightning_tasks.settings.flags import Flags, naming_flags, path, whole_number

_BOARD_SIZE = 7
_SOURCE = "A checkpoint of ours or of KataGo, an engine file, or a run folder."


class PlayConfig(EngineConfig):
    """The settings of ``go play``."""

    visits: int = setting(400, at_least=1)
    """The largest number of visits for a move. With 1, the network plays its policy alone."""
    seconds: float = setting(10.0, above=0)
    """The longest time for a move, in addition to any clock that the Go program sets."""
    rules: EngineRuleName = setting("chinese")
    """The rules, unless the Go program sets others."""
    resign: bool = setting(True)
    """Resign games that are lost."""
    human_profile: str | None = setting(None)
    """For a network with metadata, the kind of player to imitate, such as rank_5k or proyear_2020."""

    def check(self) -> None:
        if self.human_profile is not None and not self.human_profile.isidentifier():
            raise SettingError("human_profile", f"got {self.human_profile!r}; give one such as rank_5k.")


def sgf(args: list[str]) -> None:
    flags = Flags("go sgf", "Write KataGo's training rows for the moves of SGF games, in their order.")
    flags.add_argument(
        "paths", nargs="+", type=path, metavar="PATH", help="The .sgf and .sgfs files, zips and folders."
    )
    flags.flag("out-dir", path, "The new folder for the rows.", required=True)
    flags.declare(Converter)
    given = flags.read(args)
    converter = flags.config(Converter, given)
    folder, files = absolute(given.out_dir).resolve(), []
    if folder.exists() and (not folder.is_dir() or folder.samefile(".") or any(folder.iterdir())):
        raise InputError(f"--out-dir: {given.out_dir} exists already. Give a new folder.")
    for source in given.paths:
        if not (found := record_files(absolute(source))):
            refuse_other_kind(source, ".sgf, .sgfs or .zip files, or a folder of them")
            raise InputError(f"{source}: holds no .sgf, .sgfs or .zip file. Give one, or a folder of them.")
        files += found
    with naming_flags():
        converter.write(list(dict.fromkeys(files)), folder)


def play(args: list[str]) -> None:
    flags = Flags("go play", "Be a GTP engine on standard input and output, for Sabaki, GoGui or any other Go program.")
    about = f"A model file, a checkpoint, a run or a loop's folder. {PUBLISHED_NETWORKS}"
    flags.add_argument("model", nargs="?", type=path, metavar="MODEL", help=about)
    flags.declare(PlayConfig)
    given = flags.read(args)
    config = flags.config(PlayConfig, given)
    engine = Engine(config.katago)
    settings = gtp_settings(config.visits, engine.search_threads(config.threads, config.visits))
    settings |= {"rules": config.rules, "maxTime": config.seconds, "allowResignation": config.resign}
    if config.human_profile is not None:
        settings["humanSLProfile"] = config.human_profile
    play_network(engine, given.model, settings)


def loop(args: list[str]) -> None:
    """Run the self-play loop, or resume it."""
    flags = Flags(
        "go loop",
        "Train a network on its own games: self-play, shuffle, train and export, in a loop. "
        "Run the same command again to resume after a stop.",
        f"Training follows {RECIPE}, and settings such as --model.kind b6c96-fbrng go on top of it. "
        "The folder remembers those settings, the board, the rules and the komi.",
    )
    flags.add_argument("dir", type=path, metavar="DIR", help="The loop's folder.")
    flags.flag("from", path, "Start from this model file, checkpoint or run, and not from scratch.", dest="source")
    flags.flag("board-size", whole_number, f"The edge length of the board. (default: {_BOARD_SIZE})")
    flags.declare(LoopConfig)
    flags.declare(Match, "rules", "komi", "katago", "threads")
    settings: list[tuple[str, str]] = []
    given = flags.read(args, settings)
    engine, record = Engine(given.katago), _record_for(given)
    config = flags.config(LoopConfig, given, **record.flags)
    match = flags.config(Match, given, board_size=record.board_size, rules=record.rules)
    if match.komi is None and match.rules == record.rules:  # a komi suits only the rules that it was given for
        match = match.changed(komi=record.komi)

    from lightning_tasks.go.commands.loop import Loop

    command = ["lightning-tasks", "go", "loop", *args]
    Loop(absolute(given.dir), engine, config, match, record, settings, command).run()


def _record_for(given: Namespace) -> LoopRecord:
    """Return the folder's record if the flags agree with it, or a new record if the folder has none."""
    from lightning_tasks.go.commands.networks import checkpoint_in

    start = None if given.source is None else str(checkpoint_in(given.source))
    record = LoopRecord.read(absolute(given.dir) / "loop.json")
    if record is None:
        size = _BOARD_SIZE if given.board_size is None else given.board_size
        return LoopRecord(size, start=start)
    if given.board_size not in (None, record.board_size):
        raise InputError(f"--board-size: the loop in {given.dir} plays on {record.board_size}. Choose another folder.")
    if start not in (None, record.start):
        raise InputError(
            f"--from: the loop in {given.dir} began from {record.start or 'nothing'}. "
            "Leave it out to resume, or choose another folder."
        )
    return record


def shuffle(args: list[str]) -> None:
    """Shuffle a window of self-play rows, and print what was read and written."""
    flags = Flags("go shuffle", "Mix the newest self-play rows into training files. Options take one dash or two.")
    flags.add_argument("dirs", nargs="*", type=path, metavar="DIR", help="The folders of self-play .npz files.")
    flags.flag("out-dir", path, "The new folder for the output. The window's range goes into OUT.json beside it.")
    for config_class in (WindowRule, Listing, Shuffler):
        flags.declare(config_class)
    flags.flag("add-to-window-size", float, "An older name of --add-to-data-rows.", dest="add_to_data_rows")
    flags.flag("dry-run-print-resource-cost", whole_number, "Only print the disk and memory that N rows would take.")
    for name in ("batch-size", "ensure-batch-multiple", "num-waves"):
        flags.flag(name, whole_number, "This is accepted for KataGo's scripts, and has no effect.")
    flags.flag("output-npz", bool, "This is accepted for KataGo's scripts. The output is always .npz.")
    given = flags.read(args)
    rule, listing = flags.config(WindowRule, given), flags.config(Listing, given)
    shuffler = flags.config(Shuffler, given)
    if given.dry_run_print_resource_cost is not None:
        print(_shuffle_cost(rule, shuffler, given.dry_run_print_resource_cost))
        return
    if not given.dirs or given.out_dir is None:
        raise InputError("go shuffle needs folders and a place for the output, as in `selfplay --out-dir shuffled`.")

    files = listing.files([Path(folder) for folder in given.dirs])
    window = rule.choose(files)
    if window.total_rows < rule.min_rows:
        # Not an error: KataGo's scripts call this in a loop from before the first game is played.
        warn(
            f"Nothing was shuffled: there are {window.total_rows:,} rows, and --min-rows is {rule.min_rows:,}. "
            "Play more games, or lower it."
        )
        return
    if listing.order == "mtime" and len(window.files) < len(files) and mtimes_look_lost(files):
        warn("The files' times look lost, as by a copy, so the window may not hold the newest. Try --order name.")
    print(f"Window: {window.end - window.start:,} of {window.total_rows:,} rows, in {len(window.files):,} files.")
    for folder, rows in shuffler.write(window, absolute(given.out_dir)).items():
        print(f"Wrote {rows:,} rows to {folder}")


def _shuffle_cost(rule: WindowRule, shuffler: Shuffler, total_rows: int) -> str:
    window = max(min(rule.size(total_rows), total_rows), 1)
    kept = round(window * shuffler.kept_fraction(window))
    bucket = shuffler.approx_rows_per_bucket or shuffler.approx_rows_per_out_file
    held = min(kept, max(shuffler.worker_group_size, bucket))
    return (
        f"A window of {window:,} rows, of which {kept:,} are kept, in about "
        f"{max(1, round(kept / shuffler.approx_rows_per_out_file)):,} files.\n"
        f"At 19x19 that is about {kept * 900 / 1e9:,.1f} GB on disk, up to twice that in scratch files, and "
        f"{2 * held * 7700 / 1e9:,.1f} GB of memory for each of {shuffler.num_processes} threads."
    )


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
    "loop": (loop, "train a network on its own games: self-play, shuffle, train and export, in a loop"),
    "shuffle": (shuffle, "mix a window of self-play rows, with the options of KataGo's shuffle.py"),
    "train": (train, "train in a KataGo folder, with the flags of KataGo's train.py"),
    "export": (export, "write a checkpoint as the engine's model file"),
    "convert": (convert, "write one of our checkpoints as KataGo's"),
    "match": (match, "play two networks, or a network and any GTP program, against each other"),
    "play": (play, "be a GTP engine for any Go program, from a run or a model file"),
    "sgf": (sgf, "turn SGF games into training rows"),
}
