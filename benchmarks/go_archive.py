"""Fine-tune a published network on an archive of 19x19 games, and see how it then predicts them, and how it plays.

    python benchmarks/go_archive.py NET.bin.gz GAMES DIR [--visits 32] [--match-games 40] [--section.key=VALUE]

GAMES is a folder of .sgf files. One in a hundred is kept for the test, and chooses nothing. The match is against the
network that the run started from. What is in DIR already is not made again, so time a run in a new folder.
"""

import argparse
import shutil
import time
from pathlib import Path

from lightning.pytorch import Callback, Trainer

import lightning_tasks as lt
from lightning_tasks.go.commands.networks import play_match
from lightning_tasks.go.engine.games import Match
from lightning_tasks.go.engine.process import Engine


class FirstStep(Callback):
    """Says when the first step has been taken."""

    def __init__(self, started: float) -> None:
        self.started = started

    def on_train_batch_end(self, trainer: Trainer, *arguments: object) -> None:
        if trainer.global_step == 1:
            print(f"First step after {time.monotonic() - self.started:.0f} s, and {time.process_time():.0f} s of CPU.")


def split_games(archive: Path, folder: Path) -> None:
    for number, game in enumerate(sorted(archive.rglob("*.sgf"))):
        if not (copy := folder / ("test" if number % 100 == 50 else "games") / f"{number:07}.sgf").exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(game, copy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("network", type=Path)
    parser.add_argument("games", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--visits", type=int, default=32)
    parser.add_argument("--match-games", type=int, default=40)
    options, settings = parser.parse_known_args()
    folder = options.folder
    split_games(options.games, folder)

    data = {"data.path": folder / "games", "data.test_path": folder / "test", "data.cache_path": folder / "cache"}
    own = dict(setting.removeprefix("--").split("=", 1) for setting in settings)
    start = {"model.init_from": options.network, "trainer.default_root_dir": folder / "run"}
    started, cpu = time.monotonic(), time.process_time()
    run = lt.fit("go-finetune.yaml", data | start | own, callbacks=[FirstStep(started)])
    print(f"Fine-tuned in {time.monotonic() - started:.0f} s, with {time.process_time() - cpu:.0f} s of CPU time.")
    for name, source in (("before", options.network), ("after", run.path)):
        scores = lt.test(source, data | {"trainer.default_root_dir": folder / name})
        print(f"{name}: predicts {scores['test/pacc1']:.2%} of {scores['test/nsamp']:,.0f} moves")
    match = Match(games=options.match_games, visits=options.visits, board_size=19, komi=7.5)
    play_match(Engine(), match, run.path, options.network, folder)


if __name__ == "__main__":
    main()
