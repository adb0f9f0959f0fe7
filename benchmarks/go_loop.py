"""How strong the self-play loop is, against GNU Go and on the ladder of a published network's visits.

    lightning-tasks go loop DIR --board-size 9 --time-limit 30m
    python benchmarks/go_loop.py DIR [--ladder g170-b6c96.bin.gz] [--minutes 10 20] [--games 40] [--visits 400]

The last network, and the one that was the newest after each of --minutes, plays GNU Go at level 10. The last then
climbs the ladder, on which its own visits stay and the opponent's rise, until it scores less than half. All games have
a komi of 7.5.
"""

import argparse
import shlex
import tempfile
from pathlib import Path

from go_finetune import GNU_GO

from lightning_tasks.go.commands.networks import play_match
from lightning_tasks.go.engine.games import GTP, Match
from lightning_tasks.go.engine.process import Engine
from lightning_tasks.go.loop_record import LoopRecord


def climb(engine: Engine, match: Match, model: Path, ladder: Path, rungs: list[int], folder: Path) -> None:
    for visits in sorted(rungs):
        with tempfile.TemporaryDirectory() as scratch:
            settings = match.changed(visits=visits).gtp_settings()
            command = [str(engine.program), *engine.gtp_arguments(ladder.absolute(), settings, Path(scratch))]
            result = play_match(engine, match, model, GTP + shlex.join(command), folder)
        print(f"Against {ladder.name} at {visits} visits: {result}\n", flush=True)
        if result.score < 0.5:
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, nargs="*", default=[])
    parser.add_argument("--games", type=int, default=40)
    parser.add_argument("--visits", type=int, default=400)
    parser.add_argument("--gnugo", default="gnugo", help="the program, or nothing to leave out its matches")
    parser.add_argument("--ladder", type=Path, help="the model file of the ladder's network")
    parser.add_argument("--rungs", type=int, nargs="+", default=[1, 4, 16, 64, 400], help="its visits")
    options = parser.parse_args()
    if (record := LoopRecord.read(options.folder / "loop.json")) is None or not record.accepted:
        parser.error(f"{options.folder} holds no loop with a network")
    if options.ladder is not None and not options.ladder.is_file():
        parser.error(f"{options.ladder} is no file")
    engine, models, games = Engine(), options.folder / "models", options.folder / "benchmark"
    match = Match(games=options.games, visits=options.visits, board_size=record.board_size, komi=7.5)
    for seconds in (record.seconds, *(60 * minutes for minutes in options.minutes)) if options.gnugo else ():
        for best in [network for network in record.accepted if network["seconds"] <= seconds][-1:]:
            result = play_match(engine, match, models / best["name"], f"{GTP}{options.gnugo} {GNU_GO}", games)
            print(f"After {best['seconds'] / 60:.1f} minutes, {best['name']} against GNU Go: {result}\n", flush=True)
    if options.ladder is not None:
        climb(engine, match, models / record.accepted[-1]["name"], options.ladder, options.rungs, games)


if __name__ == "__main__":
    main()
