"""``go sgf`` and ``go play``: games in, and a game against a person. Torch is imported only to export a checkpoint."""

import tempfile
from pathlib import Path

from lightning_tasks.core import checks
from lightning_tasks.core.console import aside
from lightning_tasks.core.cores import available_cores
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.file_kinds import refuse_other_kind
from lightning_tasks.core.files import absolute
from lightning_tasks.datamodules.go.sgf.conversion import Converter
from lightning_tasks.datamodules.go.sgf.games import RULES
from lightning_tasks.datamodules.go.sgf.sources import record_files
from lightning_tasks.go.engine.process import Engine, gtp_settings
from lightning_tasks.settings.flags import Flags, naming_flags, path, whole_number
from lightning_tasks.storage.engine_files import is_engine_file

PLAYED_RULES = ("chinese", "japanese", "korean", "aga", "bga", "new-zealand", "tromp-taylor")


def add_engine_flags(flags: Flags) -> None:
    flags.flag("katago", path, "the engine (default: katago on PATH)")
    flags.flag("threads", whole_number, "the cores that the engine may use", available_cores())


def sgf(args: list[str]) -> None:
    flags = Flags("go sgf", "Write KataGo's training rows for the moves of SGF games, in their order.")
    flags.add_argument("paths", nargs="+", type=path, metavar="PATH", help=".sgf and .sgfs files, zips and folders")
    flags.flag("out-dir", path, "the new folder for the rows", required=True)
    flags.flag("pos-len", whole_number, "the edge of the tensors; larger boards are skipped", 19)
    flags.flag("player", str, "take only the moves of the player of this name")
    flags.flag("rules", str.lower, "for games that name none (default: by their komi)", choices=list(RULES))
    flags.flag("num-processes", whole_number, "games to work on at once", available_cores())
    given = flags.read(args)
    folder, files = absolute(given.out_dir).resolve(), []
    if folder.exists() and (not folder.is_dir() or folder.samefile(".") or any(folder.iterdir())):
        raise InputError(f"--out-dir: {given.out_dir} is there already. Give a new folder.")
    for source in given.paths:
        if not (found := record_files(absolute(source))):
            refuse_other_kind(source, ".sgf, .sgfs or .zip files, or a folder of them")
            raise InputError(f"{source}: holds no .sgf, .sgfs or .zip file. Give one, or a folder of them.")
        files += found
    with naming_flags():
        converter = Converter(given.pos_len, given.player, given.rules, given.num_processes)
    converter.write(list(dict.fromkeys(files)), folder)


def play(args: list[str]) -> None:
    flags = Flags("go play", "Be a GTP engine on standard input and output, for Sabaki, GoGui or any other Go program.")
    flags.add_argument("model", type=path, metavar="MODEL", help="a model file, a checkpoint or a run folder")
    flags.flag("visits", whole_number, "the most for a move; 1 plays the network's first thought", 400)
    flags.flag("seconds", float, "the most for a move, besides any clock that the program sets", 10.0)
    flags.flag("rules", str.lower, "unless the program sets others", "chinese", choices=PLAYED_RULES)
    flags.flag("no-resign", bool, "play every game to its end")
    flags.flag("human-profile", str, "for a network with metadata, whom to imitate, such as rank_5k or proyear_2020")
    add_engine_flags(flags)
    given = flags.read(args)
    settings = gtp_settings(checks.count("--visits", given.visits), checks.count("--threads", given.threads))
    settings |= {"rules": given.rules, "maxTime": checks.number("--seconds", given.seconds, above=0)}
    settings |= {"allowResignation": not given.no_resign}
    if given.human_profile is not None:
        if not given.human_profile.isidentifier():
            raise InputError(f"--human-profile: got {given.human_profile!r}; give one such as rank_5k.")
        settings["humanSLProfile"] = given.human_profile
    engine, model = Engine(given.katago), absolute(given.model)
    with tempfile.TemporaryDirectory() as scratch:
        if not (is_engine_file(model) and model.is_file()):
            from lightning_tasks.go.commands.networks import model_file

            with aside():
                model = model_file(given.model, Path(scratch), "Playing", engine)
        engine.converse(model, settings, Path(scratch))
