"""Each workload's compiled step: its graphs, its agreement with the eager step, and what a CUDA graph needs of it."""

import re
import shutil
from pathlib import Path

import pytest
import torch

import lightning_tasks as lt
from benchmarks.short_runs.inputs import (
    QUICK_GO,
    QUICK_HANDWRITING,
    QUICK_LORENZ,
    QUICK_VISION,
)
from benchmarks.short_runs.results import assert_identical, checkpoint_of, results_of
from lightning_tasks.cli.main import main
from lightning_tasks.core.console import is_first_process
from lightning_tasks.runtime import ranks
from tests.compiling.support import trace_only
from tests.lorenz.support import QUICK_OBSERVED
from tests.own_project.support import go_back
from tests.processes import Job, ddp_options
from tests.support import as_options

pytestmark = pytest.mark.slow
SHORT = {"trainer.max_steps": 10, "trainer.limit_train_batches": 4, "trainer.log_every_n_steps": 1}
GENERAL = QUICK_LORENZ | {
    "model.name": "general",
    "model.network_args": "{width: 4}",
    "model.dropout": None,
    "model.noise": 1,
    "stages": "[{epochs: 1, lr: [0.01, 0.02], data: {rollout: 1}}, {epochs: 2, lr: [0.001, 0], data: {rollout: 3},"
    " model: {clamp: 0.001, noise: 0.5, gradient_clip: 0.1}}]",
}
ONE_SIZE = QUICK_VISION | {
    "data.batch_size": 4,
    "data.image_size": 8,
    "stages": "[{epochs: 1, lr: [0.01, 0.05]}, {epochs: 2, lr: [0.05, 0],"
    " model: {label_smoothing: 0.3, mixup_alpha: 0, cutmix_alpha: 0}}]",
}
GO = ["_training_score", "clip_gradients", "_muon"]
# Each run crosses a stage or changes its rate, its weight decay and its renorm limits.
RUNS = {
    "go": ("go.yaml", QUICK_GO, GO),
    "lorenz": ("lorenz.yaml", GENERAL, ["one_lead"]),
    "vision": ("vision.yaml", ONE_SIZE, ["_training_score"]),
    "handwriting": ("handwriting.yaml", QUICK_HANDWRITING | {"model.max_length": 400}, ["_loss", "_muon"]),
    "lorenz-observed": ("lorenz-observed.yaml", QUICK_OBSERVED, ["one_lead"]),
}
OF_THE_BATCH = re.compile("l_(unpacked|targets|seki_scale|images|tokens|text_ids|states|truth|noise|weights)_")


def train(name, preset, settings, **more):
    return lt.fit(preset, settings | SHORT | {"checkpoint.longterm_every_n_steps": 1} | more, name=name)


def distance(first, second):
    pairs = zip(first["state_dict"].values(), second["state_dict"].values(), strict=True)
    return sum(float((a - b).square().sum()) for a, b in pairs if a.is_floating_point()) ** 0.5


def losses(run):
    return [line["train/loss"] for line in run.metrics if "train/loss" in line]


@pytest.mark.parametrize(
    "workload", [pytest.param(name, marks=[] if name == "lorenz" else pytest.mark.long) for name in RUNS]
)
def test_a_run_is_one_graph_for_each_function_with_the_eager_results(workload, monkeypatch):
    (preset, settings, functions), graphs = RUNS[workload], trace_only(monkeypatch.setattr)
    compiled, eager = train("compiled", preset, settings, compile="graphs"), train("eager", preset, settings)
    assert [graph.function for graph in graphs] == functions
    assert all(graph.calls > 8 for graph in graphs)
    assert losses(compiled) == pytest.approx(losses(eager), rel=1e-3)  # ten steps amplify float32's rounding
    found, expected = (checkpoint_of(run.path) for run in (compiled, eager))
    # Adam takes whole steps on gradients that are only rounding, so the weights are judged by how far they have come.
    first = checkpoint_of(eager.path, "longterm-step-000000001")
    assert found["state_dict"].keys() == expected["state_dict"].keys()
    if workload != "go":  # whose first layer has many such gradients, and is compared in float64 below
        assert distance(found, expected) < 0.01 * distance(first, expected)
    states = [checkpoint["optimizer_states"][0]["state"] for checkpoint in (found, expected)]
    assert {n: set(state) for n, state in states[0].items()} == {n: set(state) for n, state in states[1].items()}

    # A Python number that changed would have made another graph, or have become an input.
    for graph in graphs:
        moving = [name for name, addresses in graph.addresses.items() if len(addresses) > 1]
        assert [name for name in moving if not OF_THE_BATCH.match(name)] == [], graph.function
        assert len(graph.addresses) > len(moving) + 4
        assert len(graph.numbers) <= (2 if graph.function == "_loss" else 0)  # the tokens' and the targets' length


@pytest.mark.long
def test_in_float64_a_compiled_go_run_ends_with_the_eager_weights(monkeypatch):
    graphs, settings = trace_only(monkeypatch.setattr), QUICK_GO | {"trainer.precision": "64-true"}
    runs = train("compiled", "go.yaml", settings, compile="graphs"), train("eager", "go.yaml", settings)
    assert {graph.function for graph in graphs if graph.calls > 8} == set(GO)
    assert distance(*(checkpoint_of(run.path) for run in runs)) < 1e-8  # the run moves them by 1.6


@pytest.mark.long
def test_a_stage_that_changes_the_program_gets_one_more_graph_and_frozen_weights_rest(monkeypatch):
    graphs = trace_only(monkeypatch.setattr)
    stages = "[{epochs: 1, lr: 0.05}, {epochs: 2, lr: 0.05, data: {image_size: 12}, model: {freeze_backbone: true}}]"
    more = {"stages": stages, "compile": "graphs", "ema": None}
    train("run", "vision.yaml", {k: v for k, v in ONE_SIZE.items() if k != "ema.decay"}, **more)
    assert [graph.function for graph in graphs] == ["_training_score"] * 2
    before, after = (checkpoint_of("runs/run", name)["state_dict"] for name in ("longterm-step-000000004", "last"))
    assert torch.equal(before["network.0.weight"], after["network.0.weight"])
    assert not torch.equal(before["criterion.weight"], after["criterion.weight"])


def resume_a_compiled_run(world_size, is_real):
    graphs = [] if is_real else trace_only(setattr)
    settings = GENERAL | SHORT | {"trainer.accumulate_grad_batches": 2, "trainer.max_steps": 5, "lookahead.k": 2}
    options = ["fit", "--config=lorenz.yaml", *as_options(settings), *ddp_options(world_size)]
    assert main([*options, "--name=unbroken", "--compile=true", "--checkpoint.longterm_every_n_steps=1"]) == 0
    if is_first_process():
        go_back("runs/unbroken", 3, "runs/resumed")
    ranks.largest(0)
    assert main([*options, "--name=resumed"]) == 0  # which is auto, and so does what the checkpoint says
    assert is_real or len(graphs) == 2
    if is_first_process():
        printed = Path("runs/resumed/log.txt").read_text()
        assert printed.count("Step:   compiled") == 2 and "stays eager" not in printed
        assert_identical(results_of("runs/resumed"), results_of("runs/unbroken"))


@pytest.mark.long
def test_two_ranks_resume_a_compiled_run_exactly():
    Job(resume_a_compiled_run, 2, False, ranks=2).finish()


@pytest.mark.long
def test_the_real_compiler_resumes_exactly():
    assert shutil.which("g++"), "Inductor needs a C++ compiler"
    resume_a_compiled_run(1, is_real=True)
