"""The flags of ``go loop``. Torch is imported only once they have been read."""

from argparse import Namespace

from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import absolute
from lightning_tasks.go.commands.games import PLAYED_RULES, add_engine_flags
from lightning_tasks.go.engine.match import Match
from lightning_tasks.go.engine.process import Engine
from lightning_tasks.go.engine.selfplay import SelfPlay
from lightning_tasks.go.loop_record import RECIPE, LoopRecord
from lightning_tasks.settings.flags import Flags, path, whole_number

_BOARD_SIZE = 7
_GENERATIONS = 16
# A short match is noisy, and from nothing a new network is nearly always the better one. A trained start can be lost.
_GATE_SCORE, _GATE_SCORE_WITH_START = 0.4, 0.5


def loop(args: list[str]) -> None:
    """Run the loop, or go on with it."""
    flags, settings = _flags(), list[tuple[str, str]]()
    given = flags.read(args, settings)
    engine, record = Engine(given.katago), _record_for(given)

    from lightning_tasks.datamodules.go.window import WindowRule
    from lightning_tasks.go.commands.loop import Loop, LoopPlan
    from lightning_tasks.runtime.stop_requests import seconds_in

    if record.flags:
        flags.set_defaults(**record.flags)
        given = flags.read(args, [])
    rules = given.rules or record.rules
    # A komi suits the rules that it was given for.
    komi = record.komi if given.komi is None and rules == record.rules else given.komi
    match = Match(given.gate_games, given.visits, record.board_size, komi, given.threads, rules)
    gate_score = _GATE_SCORE if record.start is None else _GATE_SCORE_WITH_START
    plan = LoopPlan(
        SelfPlay(given.games, given.visits, match, given.cheap_share, given.cheap_visits),
        match,
        # The growth of the window is that of KataGo's scripts.
        WindowRule(given.min_rows, expand_window_per_row=0.4, taper_window_exponent=0.65),
        _GENERATIONS if given.generations is None and given.time_limit is None else given.generations,
        given.samples_per_generation,
        given.final_games,
        None if given.time_limit is None else seconds_in("--time-limit", given.time_limit),
        settings,
        given.visits if given.gate_visits is None else given.gate_visits,
        gate_score if given.gate_score is None else given.gate_score,
        record,
    )
    Loop(absolute(given.dir), engine, plan, ["lightning-tasks", "go", "loop", *args]).run()


def _record_for(given: Namespace) -> LoopRecord:
    """The folder's, if the flags agree with it, or else a new one."""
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
            "Leave it out to go on, or choose another folder."
        )
    return record


def _flags() -> Flags:
    flags = Flags(
        "go loop",
        "Teach a network by its own games: self-play, shuffle, train, export and gate, again and again. "
        "Run the same command again to go on after a stop.",
        f"Training follows {RECIPE}, and settings such as --model.kind b6c96-fbrng go on top of that.",
    )
    flags.add_argument("dir", type=path, metavar="DIR", help="the base folder")
    flags.flag("from", path, "start from this model file, checkpoint or run, not from nothing", dest="source")
    flags.flag("time-limit", str, "begin no further stage after this long: seconds, 90m, 12h or HH:MM:SS")
    flags.flag("generations", whole_number, f"networks to train in all (default: {_GENERATIONS}, or to --time-limit)")
    flags.flag("board-size", whole_number, f"the board's edge (default: the folder's, else {_BOARD_SIZE})")
    flags.flag("rules", str.lower, "default: the folder's, else area scoring and superko", choices=PLAYED_RULES)
    flags.flag("komi", float, "default: the folder's, else a fair one for the board and rules")
    flags.flag("games", whole_number, "self-play games in each generation", 120)
    flags.flag("visits", whole_number, "for a full search in self-play, and for a move in the final match", 48)
    flags.flag("cheap-share", float, "the share of self-play moves that get a cheap search, and give no row", 0.5)
    flags.flag("cheap-visits", whole_number, "for a cheap search (default: a sixth of --visits)")
    flags.flag("min-rows", whole_number, "the smallest window of rows to train on", 6000)
    flags.flag("samples-per-generation", whole_number, "rows to train on in each generation", 24_000)
    flags.flag("gate-games", whole_number, "games of a new network against the best one", 20)
    flags.flag("gate-visits", whole_number, "for a move in those", 8)
    scores = f"{_GATE_SCORE}, and {_GATE_SCORE_WITH_START} with --from"
    flags.flag("gate-score", float, f"the share of their points that accepts it (default: {scores})")
    flags.flag("final-games", whole_number, "games of the best network against the first, at the end", 100)
    add_engine_flags(flags)
    return flags
