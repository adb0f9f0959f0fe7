"""What ``auto`` chooses and keeps, and how a compiler that fails or errs ends in the eager step."""

import signal

import pytest
import torch
from lightning.pytorch import Callback

import lightning_tasks as lt
from benchmarks.short_runs.results import assert_identical, checkpoint_of
from lightning_tasks.components.muon import MuonAdamW
from lightning_tasks.core.errors import Stopped
from tests.compiling.support import step_line, trace_only
from tests.compiling.test_steps import GENERAL
from tests.own_project.support import go_back

pytestmark = pytest.mark.slow
SMALL = GENERAL | {"model.network_args": "{width: 2, layers: 0}", "stages": None, "data.rollout": 2}


def train(name, steps=4, **more):
    limits = {"trainer.max_steps": steps, "trainer.max_epochs": -1, "trainer.limit_val_batches": 0}
    return lt.fit("lorenz.yaml", SMALL | limits | {"checkpoint.longterm_every_n_steps": 1} | more, name=name)


@pytest.fixture
def compiled_calls(monkeypatch):
    """The calls of a compiler that changes nothing, and whose work ``auto`` takes to be repaid by six batches."""
    calls = []

    def counting(function, **_):
        return lambda *arguments: (calls.append(function.__name__), function(*arguments))[1]

    monkeypatch.setattr(torch, "compile", counting)
    monkeypatch.setattr(lt.LorenzTask, "batches_that_repay_compiling", lambda *_: 6)
    return calls


def test_auto_compiles_a_long_run_and_a_resume_near_its_end(compiled_calls):
    assert step_line(train("long", 6)) == "Step:   compiled, as its 6 batches repay that"
    go_back("runs/long", 5, "runs/resumed")
    compiled_calls.clear()
    assert step_line(train("resumed", 6)).startswith("Step:   compiled") and compiled_calls


def test_auto_leaves_a_short_run_eager_until_it_is_extended_by_enough(compiled_calls):
    for steps in (5, 8):
        assert step_line(train("run", steps)).startswith("Step:   eager") and not compiled_calls
    assert step_line(train("run", 14)).startswith("Step:   compiled") and compiled_calls


def test_a_run_without_an_end_is_compiled_once_it_has_proved_long(compiled_calls):
    class Watch(Callback):
        def on_train_batch_end(self, trainer, *_):
            assert bool(compiled_calls) == (trainer.global_step > 6)
            trainer.should_stop = trainer.global_step == 7

    settings = SMALL | {"trainer.max_epochs": -1, "trainer.limit_val_batches": 0}
    assert "compiled from step 6 on" in step_line(lt.fit("lorenz.yaml", settings, callbacks=[Watch()]))
    assert compiled_calls


def test_a_run_that_began_eagerly_stays_so_under_auto(compiled_calls):
    train("run", 1, compile=False)
    assert step_line(train("run", 8, compile="auto")) == "Step:   eager, as the run began so" and not compiled_calls


def test_by_default_a_cpu_compiles_only_what_is_known_to_gain():
    cpu, cuda = torch.device("cpu"), torch.device("cuda")
    for task in (lt.GoTask(), lt.HandwritingTask(), lt.LorenzTask()):
        assert task.config.compile == "auto"
        assert task.batches_that_repay_compiling(cpu) == float("inf") > task.batches_that_repay_compiling(cuda)
    few = {"trainer.max_steps": 1, "trainer.limit_val_batches": 0, "data.members": 2, "data.spinup": 1}
    assert "only 8,000 batches or more" in step_line(lt.fit("lorenz-local.yaml", few))  # the preset has 8,680


def no_compiler(function, module):
    raise OSError("no compiler")


def wrong_gradient(function, module):
    """The same values, and half of the gradient through the gates. The head is still zero, and hides them."""
    for node in module.graph.nodes:
        if node.target == "tanh":
            node.op, node.target = "call_function", lambda x: (x.tanh() + x.tanh().detach()) / 2


def wrong_update(function, module):
    for node in module.graph.nodes:
        if node.target is torch._foreach_sub_:
            node.target = torch._foreach_add_


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(no_compiler, "could not compile it"), (wrong_gradient, "the gradient of"), (wrong_update, "the change of")],
)
def test_a_planted_fault_ends_in_the_eager_step(fault, reason, monkeypatch, capsys):
    graphs = trace_only(monkeypatch.setattr, fault)
    if fault is wrong_update:  # of the updates, only Muon's is traced
        groups = lambda task: [{"params": [w], "muon": w.dim() > 1} for w in task.parameters()]  # noqa: E731
        monkeypatch.setattr(lt.LorenzTask, "create_optimizer", lambda task: MuonAdamW(groups(task), 0.01))
    found, expected = train("faulty", compile=True), train("eager", compile=False)
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "stays eager" in line]
    assert reason in warning and graphs[-1].calls <= 1
    found, expected = (checkpoint_of(run.path)["state_dict"] for run in (found, expected))
    if fault is wrong_update:  # the first step's loss was compiled, and rightly
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
    else:
        assert_identical(found, expected)
    graphs.clear()
    assert reason in step_line(train("faulty", 5)) and not graphs


def test_a_compiler_that_a_stop_has_killed_is_tried_again(monkeypatch):
    def killed(function, module):
        signal.raise_signal(signal.SIGTERM)
        raise OSError("g++ was terminated")

    monkeypatch.setattr(lt.LorenzTask, "batches_that_repay_compiling", lambda *_: 2)
    trace_only(monkeypatch.setattr, killed)
    with pytest.raises(Stopped):
        train("run")
    graphs = trace_only(monkeypatch.setattr)
    assert step_line(train("run")).startswith("Step:   compiled") and graphs[0].calls > 2
