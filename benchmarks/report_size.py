"""The time to write a report of many long runs, its size, and the time until Chromium has drawn all of its charts.

The runs are made up. One line in a hundred is a validation's, and each line has --metrics numbers besides its axes.
The page is opened five times, each in a new browser.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from selenium import webdriver

_MAIN = ("loss", "top1", "top5")


def write_runs(folder: Path, runs: int, lines: int, metrics: int) -> None:
    """They share one file of metrics, which saves the disk and no reading."""
    names = [*_MAIN, *(f"metric_{number}" for number in range(metrics - len(_MAIN)))]
    values = np.random.default_rng(0).lognormal(0, 0.1, (lines, metrics)) / np.arange(1, lines + 1)[:, None] ** 0.2
    with (folder / "metrics").open("w") as file:
        for number, row in enumerate(values.tolist(), start=1):
            axes = {"step": 50 * number, "epoch": number // 100, "samples": 6400 * number, "seconds": number / 8}
            keys = (f"{'train' if number % 100 else 'val'}/{name}" for name in names)
            print(json.dumps(axes | dict(zip(keys, row, strict=True))), file=file)
    for number in range(runs):
        (run := folder / "runs" / f"run-{number}").mkdir(parents=True)
        (run / "metrics.jsonl").hardlink_to(folder / "metrics")
        (run / "provenance.json").write_text(json.dumps({"outcome": "finished", "headline_metrics": _MAIN}))


def seconds_to_open(page: Path) -> float:
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    for argument in ("headless", "no-sandbox", "disable-background-networking", "window-size=1280,900"):
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        browser.get(page.as_uri())
        painted = "requestAnimationFrame(() => setTimeout(() => arguments[0](performance.now())))"
        seconds = browser.execute_async_script(painted) / 1000
        if len(browser.find_elements("css selector", "#panels .scatterlayer")) != len(_MAIN):
            raise SystemExit("The charts were not drawn.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"runs": 50, "lines": 100_000, "metrics": 6}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_runs(Path(name), given.runs, given.lines, given.metrics)
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "lightning_tasks", "report", "runs"], cwd=name, check=True, stdout=subprocess.DEVNULL
        )
        seconds, page = time.perf_counter() - start, Path(name) / "report.html"
        least, median, most = np.percentile([seconds_to_open(page) for _ in range(5)], [0, 50, 100])
        print(f"Written in {seconds:.1f} s, {page.stat().st_size / 1e6:.1f} MB")
        print(f"Open in {median:.1f} s ({least:.1f} to {most:.1f})")


if __name__ == "__main__":
    main()
