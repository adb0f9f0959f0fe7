"""``go loop``."""

from lightning_tasks.cli.commands.go.networks import add_engine_flags
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import absolute
from lightning_tasks.go.engine import Engine
from lightning_tasks.go.match import Match
from lightning_tasks.go.selfplay import SelfPlay
from lightning_tasks.settings.flags import Flags, path, whole_number

_BOARD_SIZE = 7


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
    add_engine_flags(flags)
    settings: list[tuple[str, str]] = []
    given = flags.read(args, settings)
    engine, base = Engine(given.katago), absolute(given.dir)

    from lightning_tasks.api.go.loop import Loop, LoopPlan
    from lightning_tasks.api.go.loop_record import LoopRecord
    from lightning_tasks.datamodules.go.window import WindowRule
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
