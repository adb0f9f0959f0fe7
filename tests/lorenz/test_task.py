"""Training modes, other trainers' files, and whole runs."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, Trainer
from torch import nn

import lightning_tasks as lt
from benchmarks.short_runs.results import checkpoint_of, metric_lines, weights_differ
from lightning_tasks.datamodules import LorenzDataModule
from lightning_tasks.lorenz import Ensemble, LorenzTask
from lightning_tasks.lorenz.bilinear import Bilinear
from lightning_tasks.lorenz.unet import UNet
from tests.lorenz.support import WEIGHTS, assert_close, quick_lorenz
from tests.processes import Job, start_command
from tests.support import DATA, quiet_trainer

pytestmark = pytest.mark.slow


def small_data(**settings):
    return LorenzDataModule(**{"members": 2, "val_members": 1, "snapshots": 5, "rollout": 2, "sites": 16} | settings)


def test_a_plain_trainer_and_default_arguments():
    Trainer(fast_dev_run=True, accelerator="cpu").fit(task := LorenzTask(), LorenzDataModule())
    assert task(torch.zeros(3, 40)).shape == (3, 40) and task.rollout(torch.zeros(3, 40), 4).shape == (3, 4, 40)


def test_the_bilinear_network_is_its_definition():
    def tendency(x):
        features = network.features(nn.functional.pad(x[:, None], (2, 2), "circular"))
        return features[:, 8] + torch.einsum("j,bjs,bjs->bs", network.weights, features[:, :4], features[:, 4:8])

    network, x = Bilinear().double(), torch.randn(3, 10, dtype=torch.float64)
    a = tendency(x)
    c = tendency(x + 0.025 * (b := tendency(x + 0.025 * a)))
    torch.testing.assert_close(network(x), x + (a + 2 * b + 2 * c + tendency(x + 0.05 * c)) * 0.05 / 6)
    assert sum(weight.numel() for weight in network.parameters()) == 58


@pytest.mark.parametrize(
    ("settings", "statistics", "dropout"),
    [
        ({"init_from": WEIGHTS}, False, False),
        ({"init_from": WEIGHTS, "dropout": True}, False, True),
        ({"name": "unet", "dropout": True}, True, True),
    ],
)
def test_each_mode_holds_after_a_validation_too(settings, statistics, dropout):
    class Modes(Callback):
        def on_before_backward(self, trainer, module, loss):
            seen.add((module.network.block11[1].training, module.network.dropout.training))

    seen, task = set(), LorenzTask(**settings)
    before = copy.deepcopy(task.network.block11[1].state_dict())
    quiet_trainer(max_epochs=2, val_check_interval=1, callbacks=[Modes()]).fit(task, small_data(batch_size=3))
    after = task.network.block11[1].state_dict()
    assert seen == {(statistics, dropout)} and not torch.equal(after["weight"], before["weight"])
    assert after["num_batches_tracked"] - before["num_batches_tracked"] == statistics * 4 * 2


def batch_statistics_over_two_ranks():
    class Check(Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            for ours, whole in zip(module.network.parameters(), alone.parameters(), strict=True):
                torch.testing.assert_close(ours.grad, whole.grad)
            torch.testing.assert_close(module.network.state_dict(), alone.state_dict())

    torch.manual_seed(0)
    task, data = LorenzTask("unet", clamp=None), small_data(rollout=1, batch_size=4)
    alone, states = copy.deepcopy(task.network).double(), torch.tensor(data.trajectories("fit").states)
    alone.dropout.eval()
    (alone(states[:, :-1]) - states[:, 1:]).square().mean().backward()
    quiet_trainer(max_steps=1, devices=2, strategy="ddp", precision="64-true", callbacks=[Check()]).fit(task, data)


def test_batch_statistics_span_the_ranks():
    Job(batch_statistics_over_two_ranks, ranks=2).finish()


def test_validation_counts_each_window_once_on_two_ranks(command):
    command("fit", *quick_lorenz("--name=a"))
    command("validate", "--from=runs/a")
    start_command("validate", "--from=runs/a", ranks=2).finish()
    one, two = metric_lines("runs/a")[-2:]
    assert all(two[key] == pytest.approx(one[key], rel=1e-6) for key in ("val/loss", "val/mse_lead_3"))


def test_the_originals_run_is_continued_with_its_optimiser_and_schedule(command):
    network = UNet(passes=3)
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    for _ in range(7):
        network(torch.randn(4, 8)).sum().backward()
        optimizer.step()
        schedule.step()
    weights = {f"module.{key}": value for key, value in network.state_dict().items()}
    torch.save({"net": weights, "opt": optimizer.state_dict(), "sch": schedule.state_dict(), "epoch": 6}, "a b.pth")
    options = ["--model.init_from=a b.pth", "--model.init_optimizer=true", "--model.init_schedule=true", "--name=a"]
    options = quick_lorenz(*options, "--stages=null", "--data.rollout=6", "--trainer.log_every_n_steps=2")
    command("fit", *options, "--trainer.max_epochs=1")
    Path("a b.pth").unlink()
    command("fit", *options, "--trainer.max_epochs=2")
    assert [line["train/lr"] for line in metric_lines("runs/a") if "train/lr" in line] == [0.01, 0.005]
    saved = checkpoint_of("runs/a")
    assert saved["optimizer_states"][0]["state"][0]["step"] == 7 + 4 and lt.load("runs/a").network.passes == 3
    assert saved["state_dict"]["network.block11.1.num_batches_tracked"] == 7  # frozen after the resume too


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([f"--model.init_from={WEIGHTS}", "--model.init_schedule=true"], "holds no schedule"),
        ([f"--model.init_from={WEIGHTS}", "--data.standardize=true"], "data.standardize: the weights"),
        ([f"--model.init_from={DATA / 'format-1/checkpoints/last.ckpt'}"], "holds no surrogate"),
    ],
)
def test_a_start_that_cannot_be_made(command, options, message):
    assert message in command("fit", *quick_lorenz(*options), expect=2).err


def test_a_run_that_is_not_finite_ends_at_once(command):
    options = ["--model.name=bilinear", "--model.network_args={interval: 1e9}", "--trainer.log_every_n_steps=1"]
    assert "diverged" in command("fit", *quick_lorenz(*options, "--model.dropout=null"), expect=1).err


def test_float64_reaches_the_data_the_checkpoint_and_the_loaded_task(command):
    command("fit", *quick_lorenz("--name=a", "--trainer.precision=64-true"))
    assert lt.load("runs/a")(torch.zeros(1, 8)).dtype == torch.float64
    saved = checkpoint_of("runs/a", "best")["state_dict"]
    assert not weights_differ(lt.load("runs/a").state_dict(), saved)
    command("predict", "--from=runs/a")
    assert np.load("runs/a/predictions.npz")["forecast"].dtype == np.float64


def test_the_paper_preset_has_the_originals_rates(command):
    for stage, rate in (("one_step", 0.01 * 250 / 1000), ("rollout", 0.001 * 1100 / 1000)):
        options = [
            f"--stages={stage}",
            f"--name={stage}",
            "--trainer.max_steps=1",
            "--data.members=2",
            "--data.sites=8",
        ]
        command("fit", "--config=lorenz-paper.yaml", *options, "--data.val_members=1")
        assert lt.Run(f"runs/{stage}").latest["train/lr"] == pytest.approx(rate)
    assert {"train/clamp_share", "train/grad_norm", "val/mse_lead_10"} < lt.Run("runs/rollout").latest.keys()


def test_a_users_file_in_its_own_units(command):
    series = Ensemble(sites=10).attractor(1, 600)[0] * 50 + 1000
    np.savetxt("my data.csv", np.column_stack([np.arange(600) * 0.05, series]), delimiter=";")
    stages = "--stages=[{epochs: 50, lr: [0.1, 0], mode: cos, data: {rollout: 1}, model: {gradient_clip: null}}]"
    options = ["--data.path=my data.csv", "--data.standardize=true", "--data.batch_size=50", stages, "--name=a"]
    command("fit", "--config=lorenz.yaml", *options, "--model.network_args={substeps: 1}")
    command("predict", "--from=runs/a", "--data.rollout=2")
    predicted = np.load("runs/a/predictions.npz")
    assert_close(predicted["forecast"][:-2, 1] - 1000, series[2:] - 1000, 0.05)
    assert predicted["snapshot"].tolist() == list(range(600))
    assert "per snapshot" in command("lorenz", "forecast", "--from=runs/a", "--climate-steps=80").out
    assert "Truth: the held-out" in command("lorenz", "assimilate", "--from=runs/a", "--cycles=2").out


def test_a_module_of_the_users(command):
    module = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.1))
    before = copy.deepcopy(module.state_dict())
    quiet_trainer(max_steps=2).fit(LorenzTask(network=module), small_data())
    assert weights_differ(before, module.state_dict()) and module[1].training
    before = copy.deepcopy(module.state_dict())
    assert len(lt.assimilate(module, update_every=1, iterations=2, overrides={"data.sites": 16}).update_loss) == 2
    assert not weights_differ(before, module.state_dict())
    with pytest.raises(lt.InputError, match=r"it turns \(2, 16\) into \(2, 1\)"):
        quiet_trainer(max_steps=1).fit(LorenzTask(network=nn.Linear(16, 1)), small_data())

    network = "--model.network={class_path: torch.nn.Linear, init_args: {in_features: 8, out_features: 8}}"
    options = quick_lorenz(network, "--model.name=null", "--model.network_args=null", "--name=a")
    next_command = command("fit", *options).out.rpartition("lightning-tasks ")[2].split()
    assert "Model:  Linear" in command(*next_command, "--members=2", "--climate-steps=8").out


@pytest.mark.long
@pytest.mark.figures
def test_the_default_preset_forecasts_and_assimilates_like_the_equations(command):
    command("fit", "--config=lorenz.yaml")
    assert lt.Run("runs/lorenz").latest["val/loss"] < 1e-5 and Path("runs/lorenz/figures/hovmoller.png").is_file()
    command("lorenz", "forecast", "--from=runs/lorenz", "--members=50")
    forecast, climate = (
        np.load("runs/lorenz/forecast/forecast.npz"),
        json.loads((DATA / "lorenz/climate.json").read_text()),
    )
    assert forecast["lyapunov"][0] == pytest.approx(climate["lyapunov_spectrum"][0], abs=0.1)
    assert (forecast["mse"][:40] < forecast["persistence_mse"][:40] / 100).all()
    assert lt.assimilate("runs/lorenz").error[-1] == pytest.approx(lt.assimilate().error[-1], rel=0.02)
    assert lt.assimilate("runs/lorenz", cycles=20).x == pytest.approx(lt.assimilate(cycles=20).x, abs=0.05)


def test_a_module_of_another_size_is_named():
    with pytest.raises(lt.InputError, match=r"data\.sites: Linear cannot take 16 sites .*cannot be multiplied"):
        quiet_trainer(fast_dev_run=True).fit(LorenzTask(network=nn.Linear(8, 8)), small_data())
    for network in (nn.Linear(40, 8), nn.LSTM(40, 40), nn.BatchNorm2d(40)):
        for job in (lt.forecast, lt.assimilate):
            with pytest.raises(lt.InputError, match=f"{type(network).__name__} cannot take 40 sites"):
                job(network)


def test_the_stage_line_prints_the_rate_that_is_used(command):
    scaled = ["--staged_lr.reference_batch_size=1000", "--staged_lr.scale=2", "--trainer.log_every_n_steps=1"]
    assert "rate 6e-05," in command("fit", *quick_lorenz(*scaled, "--trainer.max_steps=1", "--name=a")).out
    assert metric_lines("runs/a")[0]["train/lr"] == pytest.approx(6e-5)


def test_a_later_stages_monitor_is_doubted_at_the_first_validation(command):
    stages = "[{epochs: 2, lr: 0.01}, {epochs: 1, stop: {monitor: val/mse_lead_2, stale_blocks: 1}}]"
    outcome = command("fit", *quick_lorenz(f"--stages={stages}", "--data.rollout=1", "--trainer.max_epochs=2"))
    assert outcome.err.count("stages[1].stop.monitor: val/mse_lead_2 is not logged so far") == 1


def test_a_window_needs_cycles(command):
    assert "Give --cycles too" in command("lorenz", "assimilate", "--physical", "--window=2", expect=2).err
    with pytest.raises(lt.InputError, match="window: is the length of a cycle"):
        lt.assimilate(window=2)
