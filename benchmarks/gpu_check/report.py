"""The report: the targets first, then every row, then the tracebacks of those that failed."""

from collections import Counter
from collections.abc import Iterator, Mapping

from benchmarks.gpu_check import serving, works
from benchmarks.gpu_check.checks import RESUMES_UNDER_GRAPHS
from benchmarks.gpu_check.jobs import FAILED, PASSED, Row
from benchmarks.gpu_check.works import DEFAULTS, FASHION, FASTEST_KERNELS, GRAPHS, PLAIN_LOOP, REPLAYED, Work

Rows = Mapping[tuple[str, str], Row]  # by workload and title
_HEADER = ["Work", "Ours, by default", "Its step", "Against", "The rival", "Ratio", "Target on an H100", "Met"]
_HEADER += ["Replayed", "Compiled and replayed", "With the fastest kernels", "The plain loop"]


def count_outcomes(rows: Rows) -> str:
    return ", ".join(f"{count} {outcome}" for outcome, count in Counter(row.outcome for row in rows.values()).items())


def _table(header: list[str], lines: list[list[str]]) -> list[str]:
    cells = [[" ".join(cell.replace("|", r"\|").split()) for cell in line] for line in [header, *lines]]
    return [f"| {' | '.join(line)} |" for line in [cells[0], ["---"] * len(header), *cells[1:]]]


def _figure(row: Row | None) -> str:
    if row is None:
        return ""
    if row.outcome != PASSED:
        return row.outcome
    if "speed" in row.figures:
        return f"{row.figures['speed']:,.0f}/s"
    return f"{row.figures['seconds']:.1f} s, top-1 {row.figures['top1']:.4f}"


def _comparison(work: Work, rows: Rows) -> list[str]:
    def row_of(runner: str) -> Row | None:
        return rows.get((work.workload, work.title(runner)))

    ours, rival = rows[work.workload, work.title(DEFAULTS)], row_of(work.rival)
    ratio, target, is_met = "", "", None
    if rival is None:
        target = f"{works.FASHION_TARGET_SECONDS} s, top-1 {works.FASHION_TARGET_TOP1}"
        if ours.outcome == PASSED:
            is_quick = ours.figures["seconds"] <= works.FASHION_TARGET_SECONDS
            is_met = is_quick and ours.figures["top1"] >= works.FASHION_TARGET_TOP1
    elif ours.outcome == rival.outcome == PASSED:
        speed, times = ours.figures["speed"], ours.figures["speed"] / rival.figures["speed"]
        ratio = f"{times:.2f}"
        is_met = work.target_ratio and times >= work.target_ratio and speed >= work.target_speed
    if work.target_ratio:
        target = f"{work.target_ratio:g} times" + (f" and {work.target_speed:,}/s" if work.target_speed else "")
        target += ", and at least 2" if work.rival == PLAIN_LOOP else ""
    against = ["", ""] if rival is None else [work.rival, _figure(rival)]
    verdict = {None: "", True: "yes", False: "no"}[is_met]
    others = [_figure(row_of(runner)) for runner in (REPLAYED, GRAPHS, FASTEST_KERNELS, PLAIN_LOOP)]
    return [work.name, _figure(ours), ours.figures.get("step", ""), *against, ratio, target, verdict, *others]


def _served(comparison: serving.Serving, rows: Rows) -> list[str]:
    ours, stock = (rows["memory", comparison.title(runner)] for runner in (serving.OURS, serving.STOCK))
    ratio, verdict = "", ""
    if ours.outcome == stock.outcome == PASSED:
        times = ours.figures["speed"] / stock.figures["speed"]
        ratio, verdict = f"{times:.2f}", "yes" if times >= comparison.target_ratio else "no"
    target = f"{comparison.target_ratio:.2g} times"
    return [comparison.name, _figure(ours), "", serving.STOCK, _figure(stock), ratio, target, verdict, *[""] * 4]


def _resumes(rows: Rows) -> list[str]:
    resumed = {names: row for names, row in rows.items() if names[1] in RESUMES_UNDER_GRAPHS}
    found, outcomes = count_outcomes(resumed), {row.outcome for row in resumed.values()}
    verdict = "no" if FAILED in outcomes else "yes" if outcomes == {PASSED} else ""
    return ["A stopped run under CUDA graphs", found, "", "an unbroken one", "", "", "bit-equal", verdict, *[""] * 4]


def _lines(rows: Rows, machine: str, is_full_size: bool) -> Iterator[str]:
    yield from ["# The GPU check of lightning-tasks", "", f"{count_outcomes(rows)}. {machine}.", ""]
    if not is_full_size:
        yield from ["The sizes are tiny, so the speeds mean nothing.", ""]
    compared = [_comparison(work, rows) for work in (*works.SMALL, *works.LARGE, FASHION, works.EVOLUTION)]
    compared += [_served(comparison, rows) for comparison in serving.COMPARISONS]
    yield from ["## Targets", "", *_table(_HEADER, [*compared, _resumes(rows)]), ""]
    by_workload = sorted(rows.items(), key=lambda item: item[0][0])
    listed = [[*names, row.outcome, row.finding, f"{row.seconds:.0f}", row.call] for names, row in by_workload]
    yield from ["## Rows", "", *_table(["Workload", "Check", "Outcome", "Found", "Seconds", "Call (UTC)"], listed)]
    for (workload, title), row in by_workload:
        if row.details.strip():
            yield from ["", f"## {workload}: {title}", "", *(f"    {line}" for line in row.details.splitlines())]


def report_of(rows: Rows, machine: str, is_full_size: bool) -> str:
    return "\n".join(_lines(rows, machine, is_full_size)) + "\n"
