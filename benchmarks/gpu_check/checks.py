"""Whether a workload is right on the device. The networks are tiny, and have all of their features switched on."""

import contextlib
import io
import math
import re
import shutil
import signal
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from lightning.pytorch.callbacks import Callback, LambdaCallback

import lightning_tasks as lt
from benchmarks.gpu_check.jobs import Case, Skipped
from benchmarks.short_runs.commands import QUICK, SHORT, commands_on, engine_commands
from benchmarks.short_runs.inputs import TINY_TRANSFORMER, write_bank, write_games
from benchmarks.short_runs.results import assert_same_run, checkpoint_of, metric_lines, stub_figures, weights_differ
from lightning_tasks.cli.main import main

AGREES = "Agrees with the CPU"
RESUMES_UNDER_GRAPHS = {
    "Resumes exactly when replayed": "replay",
    "Resumes exactly when compiled and replayed": "graphs",
}
STEPS = 4  # across the edge of an epoch and of a stage
# In float32 only the order of sums differs, but on CUDA Muon orthogonalises in bfloat16.
SCORING_TOLERANCE, TRAINING_TOLERANCE = 1e-3, 2e-2
MIXED_TOLERANCE = 5e-2  # bfloat16 has 8 bits, and its errors add up over the layers
SCALER_STEPS = 24  # the gradient scaler skips steps until it has halved its scale often enough
_OWN = {
    "go": {"model.kind": "b2c16-fbrng"},  # the smallest that the engine runs
    "lorenz": {"model.dropout": False},  # each device has its own random numbers
    # Right or wrong would jump with a rounding error, and be the same for most mistakes.
    "memory": {"model.dtype": "float32", "model.measure": "likelihood", "model.normalize": False},
}


def _fit(case: Case, name: str, more: Mapping[str, Any] = {}, callbacks: Sequence[Callback] = ()) -> str:
    torch.backends.cudnn.allow_tf32 = False
    torch.set_num_threads(1)  # the workloads are checked side by side
    data = {"data.path": write_bank()} if case.workload == "handwriting" else {}
    settings = QUICK[case.workload] | SHORT | _OWN.get(case.workload, {}) | data | {"data.num_workers": 0}
    settings |= {"device": case.device, "trainer.max_steps": STEPS, "trainer.deterministic": False, **more}
    with contextlib.ExitStack() as patches:
        if name != "float32":  # they take longer than the steps
            stub_figures(lambda *change: patches.enter_context(patch.object(*change)))
        return str(lt.fit(f"{case.workload}.yaml", settings, name=name, callbacks=callbacks).path)


@cache
def _trained(case: Case) -> str:
    return _fit(case, "float32")


def _losses(run: str) -> dict[str, float]:
    lines = metric_lines(run)
    return {f"{key} at step {line['step']}": line[key] for line in lines for key in line if _is_compared(key)}


def _is_compared(key: str) -> bool:
    return key in ("train/loss", "val/loss", "train/score", "train/cache_size")


def _scores(run: str, device: str) -> dict[str, float]:
    scores = lt.validate(run, {"device": device, "trainer.limit_val_batches": SHORT["trainer.limit_val_batches"]})
    return {key: value for key, value in scores.items() if _is_compared(key)}


def difference(found: Mapping[str, float], expected: Mapping[str, float], tolerance: float) -> str:
    assert expected and found.keys() == expected.keys(), f"logged {list(found)}, and not {list(expected)}"
    errors = {key: abs(found[key] - value) / max(abs(value), 1e-6) for key, value in expected.items()}
    for key, error in errors.items():
        assert error <= tolerance, f"{key} is {found[key]:.6g}, and not within {tolerance:.1%} of {expected[key]:.6g}"
    return f"within {max(errors.values()):.1e}"


def agrees_with_the_cpu(case: Case) -> str:
    on_cpu = _fit(case._replace(device="cpu"), "on-cpu")
    training = difference(_losses(_trained(case)), _losses(on_cpu), TRAINING_TOLERANCE)
    scoring = difference(_scores(on_cpu, case.device), _scores(on_cpu, "cpu"), SCORING_TOLERANCE)
    return f"the losses of {STEPS} steps {training}; those of the same weights {scoring}"


def trains_a_transformer(case: Case) -> str:
    """With both regularisers, from a start that the CPU makes."""
    network = {"model.kind": "b4c256h4nbttflrs-fson-rsnh", "model.architecture": TINY_TRANSFORMER}
    on_cpu = case._replace(device="cpu")
    own = {"model.init_from": _fit(on_cpu, "start", network | {"trainer.max_steps": 1}), "data.path": write_games()}
    own |= {
        "model.kind": None,
        "model.optimizer": "normuon",
        "model.attn_logit_penalty_cap": 0.1,
        "model.distillation_scale": 1,
    }
    expected = _losses(_fit(on_cpu, "transformer-on-cpu", own))
    plain = difference(_losses(_fit(case, "transformer", own)), expected, TRAINING_TOLERANCE)
    mixed = _losses(_fit(case, "transformer-mixed", own | {"trainer.precision": "bf16-mixed"}))
    return f"the losses {plain} of the CPU's, and in bf16-mixed {difference(mixed, expected, MIXED_TOLERANCE)}"


def trains_in(precision: str, case: Case) -> str:
    mixed: dict[str, Any] = {"trainer.precision": precision}
    if case.workload == "memory":
        mixed = {"model.dtype": {"16-mixed": "float16", "bf16-mixed": "bfloat16"}[precision]}
    elif precision == "16-mixed" and case.device != "cpu":
        mixed |= {"trainer.max_steps": SCALER_STEPS, "trainer.limit_train_batches": SCALER_STEPS}
    run, first = _fit(case, precision, mixed), "train/loss at step 1"
    saved, losses = checkpoint_of(run), _losses(run)
    assert None not in losses.values(), f"a loss is not finite: {losses}"
    halvings = 16 - math.log2(saved.get("MixedPrecision", {}).get("scale", 2**16))
    assert halvings < saved["global_step"], "the gradient scaler skipped every step"
    near = difference({first: losses[first]}, {first: _losses(_trained(case))[first]}, MIXED_TOLERANCE)
    return f"{saved['global_step']} steps; the first loss {near} of that in float32"


def step_of(run: str) -> str:
    """Return what a run last said of its step, which may be a warning that it has given up compiling."""
    log = Path(run, "log.txt").read_text(encoding="utf-8")
    said = re.findall(r"(?:^Step: +|the step stays (?=eager)|of the step is (?=not replayed))(.*)", log, re.MULTILINE)
    return said[-1] if said else "the run did not say"


def resumes_exactly(case: Case, more: Mapping[str, Any] = {}, stop: int = 1) -> str:
    settings = {"trainer.deterministic": True, **more} | ({"model.dropout": True} if case.workload == "lorenz" else {})
    ctrl_c = LambdaCallback(
        on_train_batch_end=lambda trainer, *_: trainer.global_step == stop and signal.raise_signal(signal.SIGINT)
    )
    with contextlib.suppress(KeyboardInterrupt):
        _fit(case, "resumed", settings, [ctrl_c])
    stopped = checkpoint_of("runs/resumed")
    assert_same_run(_fit(case, "resumed", settings), _fit(case, "unbroken", settings))
    ended = checkpoint_of("runs/resumed")
    assert weights_differ(stopped["state_dict"], ended["state_dict"]), "nothing was trained"
    return f"stopped at step {stopped['global_step']}, and bit-equal at step {ended['global_step']}"


def resumes_under_graphs(mode: str, case: Case) -> str:
    """Both parts of the stopped run are long enough to replay a graph that they have captured."""
    if not case.is_cuda:
        raise Skipped("it needs CUDA")
    settings = {"model.compile": mode, "trainer.max_steps": 20}
    if stages := QUICK[case.workload].get("stages"):
        settings["stages"] = stages.replace("epochs: 2", "epochs: 9")
    finding = resumes_exactly(case, settings, stop=11)
    for run in ("runs/resumed", "runs/unbroken"):
        assert "replayed as CUDA graphs" in step_of(run), f"the step was {step_of(run)}"
    return finding


def opens_without_the_gpu(trained_in: Path, case: Case) -> str:
    assert not torch.cuda.is_available(), "the GPU is still to be seen"
    run = shutil.copytree(trained_in / "runs/float32", "runs/float32")
    logged = next(line for line in metric_lines(run) if line["step"] == STEPS and "val/loss" in line)
    scores = _scores(f"{run}/checkpoints/last.ckpt", "cpu")
    scoring = difference(scores, {key: logged[key] for key in scores}, SCORING_TOLERANCE)
    before = checkpoint_of(run)["state_dict"]
    _fit(case._replace(device="cpu"), "float32", {"trainer.max_steps": STEPS + 1})
    assert len(metric_lines(run)) > STEPS and weights_differ(before, checkpoint_of(run)["state_dict"])
    return f"its loss {scoring} of the logged one; it trains on"


def _run_all(commands: Mapping[str, list[str]]) -> str:
    """All are tried, whichever fails."""
    problems = []
    for name, arguments in commands.items():
        with contextlib.redirect_stderr(io.StringIO()) as said:
            try:
                if status := main(arguments):
                    problems.append(AssertionError(f"{name} exited with {status}: {said.getvalue().strip()}"))
            except Exception as error:
                problems.append(error)
    if problems:
        raise ExceptionGroup("; ".join(map(str, problems)), problems)
    return ", ".join(commands)


def runs_its_commands(case: Case) -> str:
    return _run_all(commands_on(case.workload, _trained(case), case.device))


def runs_the_engines_commands(case: Case) -> str:
    if shutil.which("katago") is None:
        raise Skipped("katago is not on PATH")
    return _run_all(engine_commands(_trained(case), case.device))


def checks_of(workload: str) -> dict[str, Callable[[Case], str]]:
    checks: dict[str, Callable[[Case], str]] = {AGREES: agrees_with_the_cpu}
    checks |= {precision: partial(trains_in, precision) for precision in ("bf16-mixed", "16-mixed")}
    checks |= {"Commands": runs_its_commands}
    if workload == "go":
        checks |= {"Commands with the engine": runs_the_engines_commands, "A transformer": trains_a_transformer}
    return checks | {"Resumes exactly": resumes_exactly}
