"""Fine-tune a published network on games of GNU Go, and see how well it then predicts that player, and plays it.

    python benchmarks/go_finetune.py NET.bin.gz DIR [--games 150] [--board-size 9] [--gnugo PATH] [--section.key=VALUE]

GNU Go at level 10 plays itself from four random stones, so that no two games share an opening. A fifth as many games
again are kept for the test, and choose nothing. What is in DIR already is not made again.
"""

import argparse
import random
import time
from contextlib import closing
from pathlib import Path

import lightning_tasks as lt
from lightning_tasks.go.commands.networks import play_match
from lightning_tasks.go.engine.games import Match
from lightning_tasks.go.engine.process import Engine
from lightning_tasks.go.engine.referee import Program

GNU_GO = "--mode gtp --level 10 --chinese-rules --positional-superko"
COLUMNS = "ABCDEFGHJKLMNOPQRST"


def write_game(gnugo: str, size: int, number: int, path: Path) -> None:
    inner = [(x, y) for x in range(2, size - 2) for y in range(2, size - 2)]
    with closing(Program([gnugo, *GNU_GO.split(), "--seed", str(number + 1)])) as player:
        player.tell(f"boardsize {size}")
        player.tell("komi 7.5")
        stones = {"B": "", "W": ""}
        for colour, (x, y) in zip("BWBW", random.Random(number).sample(inner, 4), strict=True):
            player.tell(f"play {colour} {COLUMNS[x]}{size - y}")
            stones[colour] += f"[{chr(97 + x)}{chr(97 + y)}]"
        moves: list[str] = []
        while moves[-2:] != ["", ""] and (move := player.ask(f"genmove {'BW'[len(moves) % 2]}")) != "resign":
            moves.append("" if move == "PASS" else chr(97 + COLUMNS.index(move[0])) + chr(97 + size - int(move[1:])))
        header = f"SZ[{size}]KM[7.5]RU[Chinese]RE[{player.ask('final_score')}]AB{stones['B']}AW{stones['W']}"
    path.parent.mkdir(parents=True, exist_ok=True)
    nodes = "".join(f";{'BW'[turn % 2]}[{move}]" for turn, move in enumerate(moves))
    path.write_text(f"(;{header}{nodes})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("network", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--games", type=int, default=150)
    parser.add_argument("--board-size", type=int, default=9)
    parser.add_argument("--gnugo", default="gnugo")
    parser.add_argument("--match-games", type=int, default=40)
    options, settings = parser.parse_known_args()
    folder, size = options.folder, options.board_size
    for number in range(options.games * 6 // 5):
        if not (path := folder / ("test" if number % 6 == 5 else "games") / f"{number:05}.sgf").exists():
            write_game(options.gnugo, size, number, path)

    data = {"data.path": folder / "games", "data.test_path": folder / "test", "data.cache_path": folder / "rows"}
    own = dict(setting.removeprefix("--").split("=", 1) for setting in settings)
    start = {"model.init_from": options.network, "trainer.default_root_dir": folder / "run"}
    started, cpu = time.monotonic(), time.process_time()
    run = lt.fit("go-finetune.yaml", data | start | own)
    print(f"Fine-tuned in {time.monotonic() - started:.0f} s, with {time.process_time() - cpu:.0f} s of CPU time.")
    for name, source in (("before", options.network), ("after", run.path)):
        scores = lt.test(source, data | {"trainer.default_root_dir": folder / name})
        print(f"{name}: predicts {scores['test/pacc1']:.1%} of {scores['test/nsamp']:,.0f} moves")
    match = Match(games=options.match_games, visits=32, board_size=size, komi=7.5, threads=1)
    play_match(Engine(), match, run.path, f"gtp:{options.gnugo} {GNU_GO}", folder)


if __name__ == "__main__":
    main()
