"""Teach a b4c32 on 9x9, and play it against GNU Go and against the same network trained on self-play rows.

    python benchmarks/go_distill.py TEACHER.bin.gz DIR [--rows FOLDER] [--gnugo PATH] [--section.key=VALUE]

The rival trains for as long with the recipe of go.yaml, and is not charged for the making of its rows. By default they
are the built-in ones, which g170-b6c96 has played. What is in DIR already is not trained again.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import lightning_tasks as lt
from lightning_tasks.go.commands.networks import play_match
from lightning_tasks.go.engine.games import Match
from lightning_tasks.go.engine.process import Engine

GNU_GO = "--mode gtp --level 10 --chinese-rules --positional-superko"
RIVAL = {"model.kind": "b4c32-fbrng", "length": 6.2}


def timed_fit(preset: str, settings: dict[str, Any], folder: Path) -> Path:
    started, cpu = time.monotonic(), time.process_time()
    run = lt.fit(preset, settings | {"trainer.default_root_dir": folder})
    print(f"{folder.name}: {time.monotonic() - started:.0f} s, with {time.process_time() - cpu:.0f} s of CPU time.")
    return run.path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("teacher", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=Path)
    parser.add_argument("--gnugo", default="gnugo")
    parser.add_argument("--match-games", type=int, default=40)
    options, settings = parser.parse_known_args()
    folder, own = options.folder, dict(setting.removeprefix("--").split("=", 1) for setting in settings)
    taught = {"model.teacher": options.teacher, "data.cache_path": folder / "cache"}
    student = timed_fit("go-distill.yaml", taught | own, folder / "student")
    rival = timed_fit("go.yaml", RIVAL | {"data.path": options.rows}, folder / "rival")
    match = Match(games=options.match_games, visits=100, board_size=9, komi=7.5)
    for opponent in (f"gtp:{options.gnugo} {GNU_GO}", rival):
        play_match(Engine(), match, student, opponent, folder)


if __name__ == "__main__":
    main()
