"""The check, the optimisers' rules, and a module that is not ours."""

import copy
import pickle
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.optim import SGD, Adam, AdamW

import lightning_tasks as lt
from benchmarks.short_runs.results import assert_identical, checkpoint_of, results_of
from lightning_tasks.components.compiling.check import disagreement
from lightning_tasks.components.compiling.compiler import _compiler_settings
from lightning_tasks.components.compiling.updates import TaskCompiler
from lightning_tasks.components.muon import MuonAdamW
from lightning_tasks.core.console import is_first_process
from lightning_tasks.runtime import ranks
from tests.compiling.support import trace_only
from tests.own_project.support import config, go_back
from tests.processes import Job


class Busy(nn.Sequential):
    """It has every kind of state that a forward pass can move."""

    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        self.calls, self.seen, self.total = 0, [], torch.zeros(())
        nn.init.zeros_(self[3].weight)

    def forward(self, inputs):
        self.calls += 1
        self.seen.append(len(inputs))
        self.total += 1
        return super().forward(inputs.mul_(2))


def called(network, inputs):
    return network(inputs)


def test_the_check_moves_no_state():
    network, inputs = Busy(), torch.randn(6, 4)
    before = copy.deepcopy((network.state_dict(), inputs, torch.get_rng_state()))
    assert disagreement(called, called, (network, inputs)) is None
    assert_identical((network.state_dict(), inputs, torch.get_rng_state()), before)
    assert (network.calls, network.seen, network.total) == (0, [], 0)
    assert all(weight.grad is None for weight in network.parameters())


def without_statistics(network, inputs):
    mean = network[1].running_mean.clone()
    outputs = network(inputs)
    network[1].running_mean.data.copy_(mean)
    return outputs


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        (lambda network, inputs: network(inputs) * 1.2, "the output 0"),
        (lambda network, inputs: network(inputs) * torch.nan, "the output 0"),
        (lambda network, inputs: network(inputs).detach(), "is missing"),
        (without_statistics, "the change of 1.running_mean"),
    ],
)
def test_the_check_finds_what_is_wrong_in_any_precision(wrong, named, dtype):
    torch.manual_seed(0)
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        assert named in disagreement(called, wrong, (Busy(), torch.randn(32, 4)))


def test_the_check_allows_the_rounding_of_half_precision():
    def in_float32(network, inputs):
        with torch.autocast("cpu", enabled=False):
            return network(inputs)

    torch.manual_seed(0)
    network = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU())))
    with torch.autocast("cpu", torch.bfloat16):
        assert disagreement(called, in_float32, (network, torch.randn(256, 16))) is None


OPTIMIZERS = {
    "sgd": lambda groups: SGD(groups, 0.1),
    "momentum": lambda groups: SGD(groups, 0.1, 0.9),
    "nesterov": lambda groups: SGD(groups, 0.1, 0.9, nesterov=True),
    "adam": lambda groups: Adam(groups, 0.1),
    "adamw": lambda groups: AdamW(groups, 0.1, (0.8, 0.9)),
    "muon": lambda groups: MuonAdamW(groups, 0.1),
    "normuon": lambda groups: MuonAdamW(groups, 0.1, normuon=True),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_fused_updates_take_and_skip_the_optimisers_own_steps(name, is_scaled, device, monkeypatch):
    """With a rate and a decay that change, a weight that joins late, and switches from and back to the optimiser."""
    compiler, results = TaskCompiler(True), []
    monkeypatch.setattr(compiler, "admits", lambda *_, **__: True)
    monkeypatch.setattr(compiler, "call", lambda function, *arguments, **_: function(*arguments))
    compiler.is_on = True
    for fused_steps in (range(0), range(1, 6)):
        torch.manual_seed(0)
        shapes, scaler = ((3, 5), (3, 5), (4, 2, 2), (6,), (2,)), torch.GradScaler(device, 4, enabled=is_scaled)
        weights = [nn.Parameter(torch.randn(shape).to(device, torch.float64)) for shape in shapes]
        optimizer = OPTIMIZERS[name]([{"params": weights[:3], "muon": True}, {"params": weights[3:]}])
        trainer = SimpleNamespace(optimizers=[optimizer], lr_scheduler_configs=[])
        trainer.strategy = SimpleNamespace(root_device=torch.device(device))
        trainer.precision_plugin = SimpleNamespace(scaler=scaler)
        for step in range(8):
            for group in optimizer.param_groups:
                group["lr"], group["weight_decay"] = torch.rand(2).mul(0.1).tolist()
            optimizer.zero_grad()
            loss = sum((w * torch.randn_like(w)).sum() for w in (weights if step > 1 else weights[1:-1]))
            scaler.scale(loss * (torch.nan if is_scaled and step == 4 else 1)).backward()
            scaler.unscale_(optimizer)
            with compiler.attached(trainer) if step in fused_steps else nullcontext():
                compiler._has_checked_muon = True
                scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == (2 if is_scaled else 1)
        results.append((weights, optimizer.state_dict()["state"]))
    # On CUDA, Muon's bfloat16 may round either way, and the fused Adam corrects its bias in float32.
    torch.testing.assert_close(
        *results, **({"rtol": 1e-10, "atol": 1e-12} if device == "cpu" else {"rtol": 0, "atol": 1e-4})
    )


class Copies(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        for other in (copy.deepcopy(module.backbone), pickle.loads(pickle.dumps(module.backbone))):
            assert other._compiled_call_impl is None  # or the copy would compute with the original's weights


def train_a_users_module(world_size):
    graphs = trace_only(setattr, fullgraph=False)
    settings = config() | {"ema.decay": 0.5, "trainer.max_epochs": 2, "data.batch_size": 6}
    settings |= {"trainer.devices": 2, "trainer.strategy": "ddp"} if world_size > 1 else {}
    lt.fit(settings, name="eager")
    settings |= {"compile": True, "checkpoint.longterm_every_n_steps": 1}
    lt.fit(settings, name="compiled", callbacks=[Copies()])
    # These are the check and the full batches of two epochs, and no validation.
    assert [graph.calls for graph in graphs] == [1 + 2 * (32 // (6 * world_size))]
    if is_first_process():
        found, expected = (checkpoint_of(f"runs/{name}") for name in ("compiled", "eager"))
        torch.testing.assert_close(found["state_dict"], expected["state_dict"])
        torch.testing.assert_close(found["callbacks"]["EMA"]["weights"], expected["callbacks"]["EMA"]["weights"])
        go_back("runs/compiled", 5, "runs/resumed")
    ranks.largest(0)
    lt.fit(settings, name="resumed", callbacks=[Copies()])
    if is_first_process():
        assert_identical(results_of("runs/resumed"), results_of("runs/compiled"))


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_users_module_is_compiled_with_its_keys_and_averages_unchanged(world_size):
    Job(train_a_users_module, world_size, ranks=world_size).finish()


class Drifting(nn.Module):
    """Its gradient depends on a running mean that the forward pass then moves."""

    def __init__(self):
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(4, 1))
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, inputs):
        mean = inputs.mean(dim=1)
        with torch.no_grad():
            shift = (mean - self.mean).clamp(-5, 5)
            self.mean.lerp_(mean, 0.5)
        return (self.gamma * (inputs - mean[:, None] + shift[:, None])).square().sum()


def test_the_backward_pass_sees_a_buffer_as_the_forward_pass_read_it():
    eager, compiled, inputs = Drifting(), Drifting(), torch.randn(4, 8) + 2
    eager(inputs.requires_grad_()).backward()
    with _compiler_settings(torch.device("cpu")):
        torch.compile(compiled, backend="aot_eager")(inputs).backward()
    torch.testing.assert_close((compiled.gamma.grad, compiled.mean), (eager.gamma.grad, eager.mean))
