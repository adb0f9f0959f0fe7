"""``go sgf``, which converts games, and ``go play``. Torch is imported only to export a checkpoint."""

import tempfile
from pathlib import Path

from lightning_tasks.core.config import setting
from lightning_tasks.core.console import aside
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.core.file_kinds import refuse_other_kind
from lightning_tasks.core.files import absolute
from lightning_tasks.datamodules.go.sgf.conversion import Converter
from lightning_tasks.datamodules.go.sgf.rules import EngineRuleName
from lightning_tasks.datamodules.go.sgf.sources import record_files
from lightning_tasks.go.engine.process import Engine, EngineConfig, gtp_settings, is_engine_file
from lightning_tasks.settings.flags import Flags, path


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
    converter.write(list(dict.fromkeys(files)), folder)


def play(args: list[str]) -> None:
    flags = Flags("go play", "Be a GTP engine on standard input and output, for Sabaki, GoGui or any other Go program.")
    flags.add_argument("model", type=path, metavar="MODEL", help="A model file, a checkpoint or a run folder.")
    flags.declare(PlayConfig)
    given = flags.read(args)
    config = flags.config(PlayConfig, given)
    settings = gtp_settings(config.visits, config.threads)
    settings |= {"rules": config.rules, "maxTime": config.seconds, "allowResignation": config.resign}
    if config.human_profile is not None:
        settings["humanSLProfile"] = config.human_profile
    engine, model = Engine(config.katago), absolute(given.model)
    with tempfile.TemporaryDirectory() as scratch:
        if not (is_engine_file(model) and model.is_file()):
            from lightning_tasks.go.commands.networks import model_file

            with aside():
                model = model_file(given.model, Path(scratch), "Playing", engine)
        engine.converse(model, settings, Path(scratch))
