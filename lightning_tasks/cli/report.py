"""``report RUN [RUN ...]``. No torch is imported."""

from lightning_tasks.core.errors import InputError
from lightning_tasks.settings.flags import Flags, naming_flags, path
from lightning_tasks.storage.metrics_file import AXES


def run(command: str, args: list[str]) -> None:
    flags = Flags(command, "Compare runs, also those that are still going.")
    flags.add_argument("runs", nargs="*", type=path, metavar="RUN", help="a run's folder, or a folder of runs")
    flags.flag("out", path, "an .html page, a .png of the curves, or a .csv with a row for each run", "report.html")
    flags.flag("x", str, "what the curves are drawn against", "step", choices=AXES)
    flags.flag("metrics", str, "the metrics to show, as in loss,val/top1 (default: each workload's main ones)")
    given = flags.read(args)
    if not given.runs:
        raise InputError("report needs a run. Give one or more, as in `lightning-tasks report runs/go`.")
    from lightning_tasks.reports.comparison import report

    with naming_flags():
        report(given.runs, given.out, x=given.x, metrics=given.metrics or ())
