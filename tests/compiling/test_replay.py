"""Replayed graphs give what the function gives, whatever changes between calls. Without a GPU they are simulated."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from benchmarks.short_runs.results import assert_identical, results_of
from lightning_tasks.components.compiling import replay
from lightning_tasks.components.compiling.replay import Graphs
from tests.compiling.simulated_graphs import simulate_graphs
from tests.compiling.test_steps import RUNS, losses, train
from tests.own_project.support import go_back


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        simulate_graphs(monkeypatch.setattr)
    yield request.param
    torch.compiler.reset()


@pytest.fixture
def replays(monkeypatch):
    calls, forward = [], replay._Recording.forward
    monkeypatch.setattr(replay._Recording, "forward", lambda self: (calls.append(self), forward(self))[1])
    return calls


def advance(network, states):
    states = network(states)
    return states.square().mean(), states


class Pair:
    """A network that is replayed, and a copy of it that is not."""

    def __init__(self, device, function=advance):
        torch.manual_seed(0)
        layers = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.25), nn.Tanh()
        self.device, self.graphs, self.function = device, Graphs(), function
        self.networks = [nn.Sequential(*deepcopy(layers)).to(device) for _ in range(2)]
        self.traced = torch.compile(
            function, dynamic=False, backend=lambda module, _: self.graphs.replaying(module, module.forward)
        )

    def step(self, seed, leads=1, make=lambda states: states):
        """Run both passes of a rollout on both, and compare all results and all state."""
        self.graphs.next_batch()
        self.graphs.use_in_place(self.networks[:1], [])
        found = []
        for function, network in zip((self.traced, self.function), self.networks, strict=True):
            torch.manual_seed(seed)
            first = torch.randn(8, 4, device=self.device, requires_grad=True)
            states, errors = make(first * 1), []
            for _ in range(leads):
                error, states = function(network, states)
                errors.append(error)
            sum(errors).backward()
            gradients = [weight.grad for weight in network.parameters()]
            found.append([errors, first.grad, gradients, network.state_dict(), torch.rand(1, device=self.device)])
        torch.testing.assert_close(*found)


@pytest.mark.parametrize("wants_autograd", [False, True])
def test_a_rollout_with_dropout_and_statistics_adds_up_its_gradients(device, replays, wants_autograd):
    pair = Pair(device)
    pair.graphs.wants_autograd = wants_autograd
    for seed, leads in enumerate([1, 3, 2, 3]):
        pair.step(seed, leads)
    assert len(replays) == 9 and len(set(replays)) == 3 and pair.graphs.problem is None


def test_a_changed_python_number_and_a_replaced_weight_are_followed(device, replays):
    pair = Pair(device)
    pair.step(0)
    for network in pair.networks:
        network[2].p = 0.5
    pair.step(1)
    for network in pair.networks:
        network[0].weight.data = network[0].weight.data * 2
    pair.step(2)
    assert len(replays) == 2
    pair.step(3)
    assert len(set(replays)) == 3


def test_weights_that_move_in_every_step_end_the_capturing(device, replays, monkeypatch):
    monkeypatch.setattr(replay, "_MOST_RENEWALS", 2)
    pair, earlier = Pair(device), []
    for seed in range(7):
        for network in pair.networks:
            earlier.append(network[0].weight.data)
            network[0].weight.data = network[0].weight.data * 2
        pair.step(seed)
    assert len(replays) == 2 and "keep being replaced" in pair.graphs.problem


@pytest.mark.parametrize(
    "make", [lambda x: x[:1].expand(8, -1), lambda x: x.repeat(1, 3)[:, 1:9:2], lambda x: x.T.contiguous().T]
)
def test_an_input_keeps_its_strides(device, replays, make):
    pair = Pair(device, lambda network, states: advance(network[0], states))
    for seed in range(2):
        pair.step(seed, make=make)
    assert len(replays) == 2


def test_a_branch_on_the_data_is_taken_anew(device, replays):
    def branching(network, states):
        return advance(network, states if states.sum() > 0 else -3 * states)

    pair = Pair(device, branching)
    for seed in range(6):
        pair.step(seed)
    assert len(set(replays)) >= 3


def test_a_function_that_changes_a_plain_tensor_is_not_replayed(device, replays):
    def counting(network, states):
        network.calls += 1
        return advance(network, states * network.calls)

    pair = Pair(device, counting)
    for network in pair.networks:
        network.calls = torch.zeros((), device=device)
    for seed in range(3):
        pair.step(seed)
    assert not replays and "neither a weight nor a buffer" in pair.graphs.problem


def test_a_second_backward_pass_is_refused(device):
    pair = Pair(device)
    pair.graphs.use_in_place(pair.networks, [])
    error, _ = pair.traced(pair.networks[0], torch.randn(8, 4, device=device))
    error.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="Set compile to false"):
        error.backward()


@pytest.mark.gpu
@pytest.mark.parametrize("noise", [lambda: torch.rand(()), lambda: torch.tensor([0.5], device="cuda")])
def test_what_the_host_computes_or_sends_is_not_baked_in(noise):
    pair = Pair("cuda", lambda network, states: advance(network, states * noise()))
    for seed in range(3):
        pair.step(seed)
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize("workload", [pytest.param(name, marks=pytest.mark.long) for name in RUNS])
def test_a_replayed_run_has_the_eager_losses_and_resumes_exactly(workload, device, replays):
    preset, settings, _ = RUNS[workload]
    settings = settings | {"device": device}
    replayed, eager = train("replayed", preset, settings, compile="replay"), train("eager", preset, settings)
    log = (replayed.path / "log.txt").read_text()
    assert len(replays) > 10 and "not replayed" not in log and "stays eager" not in log
    # On a GPU Muon orthogonalises in bfloat16, which magnifies the rounding of another order of sums.
    assert losses(replayed) == pytest.approx(losses(eager), rel=1e-3 if device == "cpu" else 2e-2)
    go_back(replayed.path, 6, "runs/resumed")
    assert_identical(results_of(train("resumed", preset, settings, compile="replay").path), results_of(replayed.path))
