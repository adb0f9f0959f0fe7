"""``go shuffle``, with the options of KataGo's shuffle.py. No torch is imported."""

from pathlib import Path

from lightning_tasks.core.console import warn
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import absolute
from lightning_tasks.datamodules.go.shuffler import Shuffler
from lightning_tasks.datamodules.go.window import Listing, WindowRule, mtimes_look_lost
from lightning_tasks.settings.flags import Flags, path, whole_number


def shuffle(args: list[str]) -> None:
    """Shuffle a window of self-play rows, and print what was read and written."""
    flags = Flags("go shuffle", "Mix the newest self-play rows into training files. Options take one dash or two.")
    flags.add_argument("dirs", nargs="*", type=path, metavar="DIR", help="The folders of self-play .npz files.")
    flags.flag("out-dir", path, "The new folder for the output. The window's range goes into OUT.json beside it.")
    for config_class in (WindowRule, Listing, Shuffler):
        flags.declare(config_class)
    flags.flag("add-to-window-size", float, "An older name of --add-to-data-rows.", dest="add_to_data_rows")
    flags.flag("dry-run-print-resource-cost", whole_number, "Only print the disk and memory that N rows would take.")
    for name in ("batch-size", "ensure-batch-multiple", "num-waves"):
        flags.flag(name, whole_number, "This is accepted for KataGo's scripts, and has no effect.")
    flags.flag("output-npz", bool, "This is accepted for KataGo's scripts. The output is always .npz.")
    given = flags.read(args)
    rule, listing = flags.config(WindowRule, given), flags.config(Listing, given)
    shuffler = flags.config(Shuffler, given)
    if given.dry_run_print_resource_cost is not None:
        print(_shuffle_cost(rule, shuffler, given.dry_run_print_resource_cost))
        return
    if not given.dirs or given.out_dir is None:
        raise InputError("go shuffle needs folders and a place for the output, as in `selfplay --out-dir shuffled`.")

    files = listing.files([Path(folder) for folder in given.dirs])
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
    for folder, rows in shuffler.write(window, absolute(given.out_dir)).items():
        print(f"Wrote {rows:,} rows to {folder}")


def _shuffle_cost(rule: WindowRule, shuffler: Shuffler, total_rows: int) -> str:
    window = max(min(rule.size(total_rows), total_rows), 1)
    kept = round(window * shuffler.kept_fraction(window))
    bucket = shuffler.approx_rows_per_bucket or shuffler.approx_rows_per_out_file
    held = min(kept, max(shuffler.worker_group_size, bucket))
    return (
        f"A window of {window:,} rows, of which {kept:,} are kept, in about "
        f"{max(1, round(kept / shuffler.approx_rows_per_out_file)):,} files.\n"
        f"At 19x19 that is about {kept * 900 / 1e9:,.1f} GB on disk, up to twice that in scratch files, and "
        f"{2 * held * 7700 / 1e9:,.1f} GB of memory for each of {shuffler.num_processes} threads."
    )
