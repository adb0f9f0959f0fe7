"""Every preset and command on a second device, as on CUDA and as on MPS."""

import contextlib
import io
import re
from importlib import import_module
from unittest.mock import patch

import pytest
import torch

import lightning_tasks as lt
from benchmarks.gpu_check import checks
from benchmarks.gpu_check.jobs import Case
from benchmarks.short_runs.commands import QUICK, commands_on, engine_commands, shortened, workload_of
from benchmarks.short_runs.inputs import WORKLOADS
from benchmarks.short_runs.results import checkpoint_of
from lightning_tasks.cli.main import main
from lightning_tasks.settings.presets import presets
from tests.devices.simulated import NAME, StepWaits, install
from tests.lorenz.support import forced_ocean
from tests.processes import Job

pytestmark = pytest.mark.slow
LIKE = ("cuda", pytest.param("mps", marks=pytest.mark.long))
RUNS_NO_NETWORK = re.compile("export|convert|shuffle|sgf|record|match|play")  # in the last two, the engine does
# torch's manual lists these as having no deterministic kernel on CUDA.
NOT_REPEATABLE = re.compile(
    r"(adaptive|fractional)_\w+_pool\dd_backward|avg_pool3d_backward|upsample_(?!nearest)\w+_backward|max_unpool"
    r"|reflection_pad\dd_backward|nll_loss2d|ctc_loss_backward|grid_sampler_\dd_backward|^put|histc|median.dim"
)


def printed_by(arguments):
    with contextlib.redirect_stdout(io.StringIO()) as said, contextlib.redirect_stderr(said):
        assert main(arguments) == 0, said.getvalue()
    return said.getvalue()


def run_commands(commands, device):
    for name, arguments in commands.items():
        before, said = device.operators.total(), printed_by(arguments)
        if not RUNS_NO_NETWORK.search(name):
            on_cpu = device.like == "mps" and name == "lorenz assimilate"
            assert ("Device: CPU, as this job needs float64" in said) == on_cpu, said
            assert on_cpu or device.operators.total() > before + 50, name
            assert "Device: " in said or name == "go loop", f"{name} does not say its device"


def run_all_of(workload, like):
    device = install(like)
    for preset in (name for name in presets() if workload_of(name) == workload):
        lt.fit(preset, shortened(preset), name=preset)
        assert NAME in checkpoint_of(f"runs/{preset}")["callbacks"]["ExactResume"]["random"][0], preset
    run_commands(commands_on(workload, f"runs/{workload}.yaml", NAME), device)
    if workload == "lorenz":
        commands = commands_on(workload, "runs/lorenz-general.yaml", NAME)
        run_commands(
            {"predict": [*commands["predict"], "--members=2"], "forecast": commands["lorenz forecast"]}, device
        )
    if (workload, like) == ("lorenz", "cuda"):
        for method in ("letkf", "ienks", "esmda", "hybrid"):
            options = ["--from=runs/lorenz-general.yaml", f"--method={method}", "--members=3", "--cycles=2"]
            options += ["--obs-every=1", f"--device={NAME}", *["--iterations=2"] * (method in ("ienks", "hybrid"))]
            run_commands({"lorenz assimilate": ["lorenz", "assimilate", *options]}, device)
    if workload == "memory":
        run_commands(commands_on(workload, "runs/memory-distill.yaml", NAME), device)
    assert not list(filter(NOT_REPEATABLE.search, device.operators))
    assert like != "mps" or not device.without_mps_kernel(), device.without_mps_kernel()


@pytest.mark.parametrize("like", LIKE)
@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.long
def test_its_presets_and_commands_run(workload, like):
    Job(run_all_of, workload, like).finish()


def run_with_the_engine():
    device = install()
    run_commands(engine_commands(str(lt.fit("go.yaml", shortened("go.yaml")).path), NAME), device)


@pytest.mark.engine
def test_the_commands_with_the_engine_run():
    Job(run_with_the_engine).finish()


@pytest.mark.parametrize("workload", ["go", "memory", "lorenz", "handwriting"])
def test_no_command_is_left_out(workload):
    own = import_module(f"lightning_tasks.{workload}.commands.flags").SUBCOMMANDS
    assert {f"{workload} {name}" for name in own} <= {*commands_on(workload, "", ""), *engine_commands("", "")}


def train_as_on_a_gpu(workload):
    """The GPU check's rows whose code differs on a device."""
    device, case = install(), Case(workload, NAME)
    with patch.object(checks, "SCALER_STEPS", 10):
        checks.trains_in("16-mixed", case)
    checks.resumes_exactly(case)
    assert device.operators


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.long
def test_it_trains_in_mixed_precision_and_resumes_exactly(workload):
    Job(train_as_on_a_gpu, workload).finish()


def waits_and_figures():
    device = install()
    for workload in ("go", "vision", "lorenz", "handwriting"):
        settings = {"trainer.max_steps": 4, "trainer.limit_val_batches": 0, "stages": None, "data.batch_size": 2}
        settings |= {"adaptive_weight_decay.refresh_every_n_batches": 50} if workload == "go" else {}
        settings |= {"data.rollout": 3} if workload == "lorenz" else {}
        drawn_on, waits = [], StepWaits(device)

        def draw(task, *_, drawn_on=drawn_on):
            drawn_on.append(task.device.type)
            return []

        with patch.object(getattr(lt, f"{workload.title()}Task"), "draw_figures", draw):
            lt.fit(f"{workload}.yaml", QUICK[workload] | settings | {"trainer.log_every_n_steps": 9}, callbacks=[waits])
        assert len(waits.steps) == 3 and not any(waits.steps[1:]), (workload, waits.steps)
        assert drawn_on == [NAME], workload


def test_a_step_does_not_wait_for_the_device_and_the_figures_are_drawn_on_it():
    Job(waits_and_figures).finish()


def waits_on_a_forced_ocean():
    device = install()
    forced_ocean().to_netcdf("a.nc")
    settings = {
        "data.path": "a.nc",
        "data.forcings": "co2,wind",
        "data.rollout": 3,
        "data.batch_size": 2,
        "stages": None,
    }
    settings |= {"trainer.max_steps": 4, "trainer.limit_val_batches": 0}
    lt.fit("lorenz-general.yaml", settings, name="a", callbacks=[waits := StepWaits(device)])
    assert len(waits.steps) == 3 and not any(waits.steps[1:]), waits.steps
    lt.fit(
        "lorenz-general.yaml",
        settings | {"model.loss": "crps", "model.init_from": "runs/a"},
        name="b",
        callbacks=[waits := StepWaits(device)],
    )
    assert len(waits.steps) == 3 and not any(waits.steps[1:]), waits.steps
    jobs = {"forecast": ["--climate-steps=8"], "assimilate": ["--members=3", "--cycles=2"]}
    for name, options in jobs.items():
        run_commands({f"lorenz {name}": ["lorenz", name, "--from=runs/a", f"--device={NAME}", *options]}, device)


@pytest.mark.long
def test_masks_forcings_and_distances_work_on_the_device_and_no_step_waits():
    Job(waits_on_a_forced_ocean).finish()


def make_mistakes():
    device = install("mps")
    there = torch.ones(3, device=NAME)
    for mistake, words in [
        (lambda: there + torch.ones(3), "two devices"),
        (there.numpy, "can't convert"),
        (there.double, "no float64"),
        (lambda: torch.rand(3, device=NAME, generator=torch.Generator()), "CPU generator"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=words):
            mistake()
    device.waits.clear()
    there.sum().item(), there[there > 0], torch.ones(3).to(NAME), torch.ones(3).to(NAME, non_blocking=True)
    assert device.waits.total() == 3
    torch.nn.functional.interpolate(there.view(1, 1, 3).requires_grad_(), 6, mode="linear").sum().backward()
    assert any(map(NOT_REPEATABLE.search, device.operators))
    torch.pdist(there.view(3, 1))
    assert device.without_mps_kernel()


def test_the_device_finds_planted_mistakes():
    Job(make_mistakes).finish()
