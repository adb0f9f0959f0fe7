"""Each default preset's throughput, peak memory, time to its first step, and where its steps' time goes.

    python benchmarks/workloads.py [--ranks 2] [--only go,memory] [--section.key VALUE ...]

It uses a GPU if there is one, and otherwise one thread. With --ranks it also gives the throughput of so many.
"""

import argparse

from side_by_side import report, use_one_thread
from timed_fit import timed_fit

# The warm-up and all steps, which take some seconds on one core.
STEPS = {"go": (10, 150), "memory": (1, 9), "vision": (10, 100), "lorenz": (50, 1500), "handwriting": (8, 72)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--only", default=",".join(STEPS))
    options, settings = parser.parse_known_args()
    use_one_thread()
    for name in options.only.split(","):
        warmup, steps = STEPS[name]
        overrides = {key.removeprefix("--"): value for key, value in zip(settings[::2], settings[1::2], strict=True)}
        overrides["trainer.max_steps"] = steps
        figures = timed_fit(f"{name}.yaml", warmup, overrides)
        if options.ranks > 1:
            several = timed_fit(
                f"{name}.yaml", warmup, overrides | {"trainer.devices": options.ranks, "trainer.strategy": "ddp"}
            )
            figures["times_with_ranks"] = several["samples_per_s"] / figures["samples_per_s"]
        report(name, figures)


if __name__ == "__main__":
    main()
