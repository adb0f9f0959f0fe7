"""``go shuffle``. No torch is imported."""

from argparse import Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

from lightning_tasks.core.console import warn
from lightning_tasks.core.cores import available_cores
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import absolute
from lightning_tasks.datamodules.go.shuffler import Shuffler
from lightning_tasks.datamodules.go.window import Listing, WindowRule, mtimes_look_lost
from lightning_tasks.settings.flags import Flags, path, whole_number


def rows_or_all(text: str) -> int | None:
    return None if text.lower() == "all" else whole_number(text)


def _flags() -> Flags:
    flags = Flags("go shuffle", "Mix the newest self-play rows into training files. Options take one dash or two.")
    flags.add_argument("dirs", nargs="*", type=path, metavar="DIR", help="folders of self-play npz files")
    add = flags.flag
    add("out-dir", path, "the new folder for the files; its name plus .json gets the window's range")
    add("min-rows", whole_number, "the smallest window; with fewer rows nothing is written", 250_000)
    add("max-rows", whole_number, "the largest window")
    add("expand-window-per-row", float, "how fast the window grows at first; KataGo's scripts use 0.4", 1.0)
    add("taper-window-exponent", float, "the power of the rows with which it grows; KataGo's scripts use 0.65", 1.0)
    add("taper-window-scale", float, "the rows at which that power law sets in (default: --min-rows)")
    add("add-to-data-rows", float, "size the window as if there were so many more rows", 0.0)
    add("add-to-window-size", float, "an older name of --add-to-data-rows")
    add("keep-target-rows", rows_or_all, "keep a random sample of so many rows of the window, or all", 20_000_000)
    add("approx-rows-per-out-file", whole_number, "the size of each file", 70_000)
    add("val-fraction", float, "write OUT/train and OUT/val, with this fraction of the games in val")
    add("only-include-md5-path-prop-lbound", float, "take only files whose name's hash is at least this", 0.0)
    add("only-include-md5-path-prop-ubound", float, "take only files whose name's hash is below this", 1.0)
    add("include-meta", bool, "keep the metadata array, which every file must then have")
    add("exclude-qvalues", bool, "leave out the q-value array")
    add("exclude", path, "a text file of npz files to ignore, one on each line")
    add("exclude-prefix", str, "put in front of each of those lines")
    add("exclude-basename", bool, "match those lines by file name alone")
    add("skip-mtime-range-start", float, "ignore files written from this Unix time")
    add("skip-mtime-range-end", float, "to this one")
    add("summary-file", path, "the row counts that KataGo's summarize_old_selfplay_files.py has cached")
    add(
        "order",
        str,
        "what says which files are newest: their mtime, or their network's name",
        "mtime",
        choices=["mtime", "name"],
    )
    add("seed", whole_number, "the same seed and files give the same output", 0)
    add(
        "num-processes",
        whole_number,
        "threads to work with, each of which holds a group or a bucket",
        available_cores(),
    )
    add("worker-group-size", whole_number, "rows that a thread reads at a time", 80_000)
    add("approx-rows-per-bucket", whole_number, "rows that a thread mixes at a time (default: one file's)")
    add("out-tmp-dir", path, "where to put scratch files (default: beside the output)")
    add("dry-run-print-resource-cost", whole_number, "only say what so many self-play rows would take")
    for name in ("batch-size", "ensure-batch-multiple", "num-waves"):
        add(name, whole_number, "accepted for KataGo's scripts; not needed")
    add("output-npz", bool, "accepted for KataGo's scripts; the output is always npz")
    return flags


def shuffle(args: list[str]) -> None:
    """Shuffle, and say what was taken and written."""
    given = _flags().read(args)
    given.add_to_data_rows = given.add_to_window_size or given.add_to_data_rows
    given.hash_bounds = (given.only_include_md5_path_prop_lbound, given.only_include_md5_path_prop_ubound)
    given.exclude_prefix = given.exclude_prefix or ""
    times = (given.skip_mtime_range_start, given.skip_mtime_range_end)
    if times.count(None) == 1:
        raise InputError("--skip-mtime-range-start and --skip-mtime-range-end go together. Give both.")
    given.skip_mtime_range = None if None in times else times
    for name in ("exclude", "summary_file", "out_tmp_dir"):
        setattr(given, name, getattr(given, name) and absolute(getattr(given, name)))
    rule, listing, shuffler = (_filled(cls, given) for cls in (WindowRule, Listing, Shuffler))
    if given.dry_run_print_resource_cost is not None:
        print(_cost(rule, shuffler, given.dry_run_print_resource_cost))
        return
    if not given.dirs or given.out_dir is None:
        raise InputError("go shuffle needs folders and a place for the output, as in `selfplay --out-dir shuffled`.")

    files = listing.files([Path(folder) for folder in given.dirs], warn)
    window = rule.choose(files)
    if window.total_rows < rule.min_rows:
        # Not an error: KataGo's scripts call this in a loop from before the first game is played.
        warn(
            f"Nothing was shuffled: there are {window.total_rows:,} rows, and --min-rows is {rule.min_rows:,}. "
            "Play more games, or lower it."
        )
        return
    if listing.order == "mtime" and len(window.files) < len(files) and mtimes_look_lost(files):
        warn("The files' times look lost, as by a copy, so the window may not hold the newest. Try --order name.")
    print(f"Window: {window.end - window.start:,} of {window.total_rows:,} rows, in {len(window.files):,} files.")
    for folder, rows in shuffler.write(window, absolute(given.out_dir), warn).items():
        print(f"Wrote {rows:,} rows to {folder}")


def _filled(cls: Any, given: Namespace) -> Any:
    return cls(**{field.name: getattr(given, field.name) for field in fields(cls)})


def _cost(rule: WindowRule, shuffler: Shuffler, total_rows: int) -> str:
    window = max(min(rule.size(total_rows), total_rows), 1)
    kept = round(window * shuffler.kept_fraction(window))
    held = min(
        kept, max(shuffler.worker_group_size, shuffler.approx_rows_per_bucket or shuffler.approx_rows_per_out_file)
    )
    return (
        f"A window of {window:,} rows, of which {kept:,} are kept, in about "
        f"{max(1, round(kept / shuffler.approx_rows_per_out_file)):,} files.\n"
        f"At 19x19 that is about {kept * 900 / 1e9:,.1f} GB on disk, up to twice that in scratch files, and "
        f"{2 * held * 7700 / 1e9:,.1f} GB of memory for each of {shuffler.num_processes} threads."
    )
