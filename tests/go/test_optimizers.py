"""AdamW and Muon, with the settings of KataGo v1.17."""

import shutil

import pytest
import torch

from benchmarks.short_runs.results import assert_same_run, checkpoint_of, metric_lines
from lightning_tasks import GoConfig, GoTask
from lightning_tasks.components.muon import MuonAdamW, _orthogonalised
from lightning_tasks.go.recipe import create_optimizer, gradient_cap
from tests.support import DATA, quick_go

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("optimizer", "normal"), [("adamw", (1.33 * 3e-5 * 2, 0.009 * 2)), ("muon", (2 * 1.33 * 3e-5 * 2, 0.02 * 2))]
)
def test_rates_decays_and_the_cap_follow_the_root_of_the_batch(optimizer, normal):
    network = GoTask("b2c16-fbrng-meta").network
    groups = {
        group["name"]: group for group in create_optimizer(network, 1024, GoConfig(optimizer=optimizer)).param_groups
    }
    expected = {"normal": normal, "input": (1.33 * 3e-5 * 2, 0.006 * 2), "output": (1.33 * 3e-5, 0.004 * 2)}
    for name, pair in expected.items():
        assert (groups[name]["lr"], groups[name]["weight_decay"]) == pytest.approx(pair)
    assert sum(len(group["params"]) for group in groups.values()) == len(list(network.parameters()))
    assert [name for name, group in groups.items() if group.get("muon")] == ["normal"] * (optimizer == "muon")
    assert gradient_cap(network.arch, 4, 1024, GoConfig(optimizer=optimizer)) == 11_000


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_each_learns_under_all_five_callbacks_and_resumes_exactly(command, optimizer):
    options = [
        f"--model.optimizer={optimizer}",
        "--trainer.log_every_n_steps=4",
        "--checkpoint.longterm_every_n_steps=7",
    ]
    options += ["--model.train_metrics_decay=0.5", "--model.kind=b2c16-fbrng"]
    options += [] if optimizer == "sgd" else ["--model.adaptive_lr_factor=20"]
    command("fit", *quick_go(*options, "--name=unbroken", steps=60))
    curve = [line for line in metric_lines("runs/unbroken") if "train/loss" in line]
    assert curve[-1]["train/p0loss"] < curve[0]["train/p0loss"] - 0.3 and curve[-1]["train/brn_rmax"] > 1
    callbacks = checkpoint_of("runs/unbroken")["callbacks"]
    assert set(callbacks["AdaptiveWeightDecay"]["factors"]) == {"normal", *(["input"] * (optimizer != "sgd"))}
    assert callbacks["SWASnapshots"]["updates"] and callbacks["Lookahead"]["has_synced"]
    shutil.copytree("runs/unbroken", "runs/resumed")
    shutil.copy("runs/unbroken/checkpoints/longterm-step-000000049.ckpt", "runs/resumed/checkpoints/last.ckpt")
    command("fit", *quick_go(*options, "--name=resumed", steps=60))
    assert_same_run("runs/resumed", "runs/unbroken")
    command("go", "convert", "runs/resumed", "theirs.ckpt")
    assert ("optimizer" in torch.load("theirs.ckpt", weights_only=True)) == (optimizer == "sgd")


def test_normuon_evens_out_the_rows_of_muons_step():
    torch.manual_seed(0)
    weight, gradients = torch.nn.Parameter(torch.zeros(6, 2, 1, 2)), torch.randn(2, 6, 2, 1, 2)
    optimizer = MuonAdamW([{"params": [weight], "muon": True}], lr=0.1, momentum=0, ns_steps=2, normuon=True)
    expected, squares = torch.zeros(6, 4), torch.zeros(6, 1)
    for gradient in gradients:
        weight.grad = gradient
        optimizer.step()
        step = _orthogonalised(gradient.flatten(1)[None], 2)[0]
        squares += 0.05 * (step.square().mean(1, keepdim=True) - squares)
        step = step / (squares.sqrt() + 1e-8)
        expected -= 0.1 * step * 0.1825 * 24**0.5 / step.norm()
    torch.testing.assert_close(weight.detach().flatten(1), expected)


def test_a_checkpoint_that_names_no_optimiser_is_of_sgd(command):
    shutil.copytree(DATA / "format-1", "old")
    options = ["--config=old/config.yaml", "--trainer.default_root_dir=old", "--model.optimizer=muon"]
    assert "model.optimizer was sgd and is now muon" in command("fit", *options, expect=2).err


class OwnTask(GoTask):
    def __init__(self, kind: str = "b2c16"):
        super().__init__(kind)


def test_a_subclass_that_takes_no_optimiser_resumes(command):
    options = ["--config=go.yaml", f"--model.class_path={__name__}.OwnTask", "--trainer.limit_val_batches=1"]
    for steps in (1, 2):
        outcome = command("fit", *options, f"--trainer.max_steps={steps}")
    assert "Resuming" in outcome.out and "go-sgd" not in outcome.out
