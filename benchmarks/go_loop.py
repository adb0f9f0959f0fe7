"""How strong the self-play loop is against time, with GNU Go as the measure.

    lightning-tasks go loop DIR --board-size 9 --time-limit 60m
    python benchmarks/go_loop.py DIR [--minutes 10 20 30] [--games 40] [--visits 400] [--gnugo PATH]

The network that was the best after each of those times, and the last, plays GNU Go at level 10 with a komi of 7.5.
"""

import argparse
from pathlib import Path

from go_finetune import GNU_GO

from lightning_tasks.go.commands.networks import play_match
from lightning_tasks.go.engine.games import Match
from lightning_tasks.go.engine.process import Engine
from lightning_tasks.go.loop_record import LoopRecord


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, nargs="*", default=[10, 20, 30])
    parser.add_argument("--games", type=int, default=40)
    parser.add_argument("--visits", type=int, default=400)
    parser.add_argument("--gnugo", default="gnugo")
    options = parser.parse_args()
    if (record := LoopRecord.read(options.folder / "loop.json")) is None:
        parser.error(f"{options.folder} holds no loop")
    match = Match(games=options.games, visits=options.visits, board_size=record.board_size, komi=7.5)
    for seconds in (record.seconds, *(60 * minutes for minutes in options.minutes)):
        for best in [network for network in record.accepted if network["seconds"] <= seconds][-1:]:
            model, opponent = options.folder / "models" / best["name"], f"gtp:{options.gnugo} {GNU_GO}"
            result = play_match(Engine(), match, model, opponent, options.folder / "matches")
            print(f"After {best['seconds'] / 60:.1f} minutes, {best['name']}: {result}\n", flush=True)


if __name__ == "__main__":
    main()
