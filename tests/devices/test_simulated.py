"""Every preset and command on a second device, as on CUDA and as on MPS."""

import contextlib
import io
import re

import pytest

import lightning_tasks as lt
from lightning_tasks.cli.main import main
from lightning_tasks.settings.presets import presets
from tests.devices.simulated import NAME, StepWaits, install
from tests.processes import Job
from tests.short_runs import commands_on, shortened, workload_of
from tests.support import WORKLOADS, checkpoint_of

pytestmark = pytest.mark.slow
LIKE = ("cuda", "mps")


def printed_by(arguments):
    with contextlib.redirect_stdout(io.StringIO()) as said, contextlib.redirect_stderr(said):
        assert main(arguments) == 0, said.getvalue()
    return said.getvalue()


def run_all_of(workload, like):
    device = install(like)
    for preset in (name for name in presets() if workload_of(name) == workload):
        lt.fit(preset, shortened(preset), name=preset, callbacks=[StepWaits(device)])
        assert NAME in checkpoint_of(f"runs/{preset}")["callbacks"]["ExactResume"]["ranks"][0], preset
    run = f"runs/{workload}.yaml"
    for name, arguments in commands_on(workload, run, NAME).items():
        before, said = device.operators.total(), printed_by(arguments)
        if "Device: " in said:
            on_cpu = like == "mps" and name == "lorenz assimilate"
            assert ("Device: CPU, as this job needs float64" in said) == on_cpu, said
            assert on_cpu or device.operators.total() > before + 50, name
        else:
            assert re.search("export|convert|shuffle|record", name), f"{name} does not say its device"
    print(device.without_mps_kernel())
    print(sorted(device.operators))


@pytest.mark.parametrize("like", LIKE)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_its_presets_and_commands_run(workload, like):
    print(Job(run_all_of, workload, like).finish())
