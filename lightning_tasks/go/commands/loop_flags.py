"""The flags of ``go loop``. Torch is imported only once they have been read."""

from argparse import Namespace

from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import absolute
from lightning_tasks.go.engine.match import Match
from lightning_tasks.go.engine.process import Engine
from lightning_tasks.go.loop_record import RECIPE, LoopConfig, LoopRecord
from lightning_tasks.settings.flags import Flags, path, whole_number

_BOARD_SIZE = 7


def loop(args: list[str]) -> None:
    """Run the self-play loop, or resume it."""
    flags = Flags(
        "go loop",
        "Train a network on its own games: self-play, shuffle, train, export and gate, in a loop. "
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
