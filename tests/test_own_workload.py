"""A user's LightningModule and DataModule under ``fit``: the manual's examples, and one that takes no care."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_tasks as lt
from benchmarks.short_runs.results import assert_identical, assert_same_run, checkpoint_of
from tests.manual import save_files_of
from tests.processes import start_command
from tests.support import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def example():
    save_files_of(ROOT / "docs/guides/own-module.md")
    save_files_of(ROOT / "docs/guides/own-workload.md")
    yield ["fit", "--config=spirals.yaml"]
    sys.modules.pop("spirals", None), sys.modules.pop("waves", None)


def test_the_sixth_workload_is_short_and_validates_draws_and_predicts(example):
    assert len(Path("waves.py").read_text().splitlines()) < 80
    run = lt.fit("waves.yaml", {"trainer.max_epochs": 3, "ema.decay": 0.9})
    assert run.best["val/gain_db"] > 5 and run.best["val_live/loss"] != run.best["val/loss"]
    assert (run.path / "figures/waves.png").read_bytes().startswith(b"\x89PNG")
    assert lt.validate("waves.yaml", {"ema.decay": 0.9})["val/loss"] == pytest.approx(run.best["val/loss"])
    denoised = np.load(lt.predict("waves.yaml", {"ema.decay": 0.9}))["denoised"]
    clean = sys.modules["waves"].Waves().val_set.tensors[1].numpy()
    assert np.square(denoised - clean).mean() == pytest.approx(run.best["val/loss"], rel=1e-5)


def test_the_example_learns_with_our_callbacks_and_folder(example, command):
    printed = command(*example)
    run, checkpoint = lt.Run("runs/spirals"), checkpoint_of("runs/spirals", "best")
    assert run.best["val/accuracy"] > 0.95 and "val/accuracy" in printed.out and printed.err == ""
    assert {"EMA", "Lookahead"} <= checkpoint["callbacks"].keys()
    assert {"config.yaml", "provenance.json", "log.txt", "tensorboard"} <= {path.name for path in run.path.iterdir()}
    command(*printed.out.splitlines()[-1].split()[2:])
    module = lt.load(run, into=sys.modules["spirals"].Classifier())
    assert_identical(dict(module.state_dict()), checkpoint["callbacks"]["EMA"]["weights"])
    assert "cannot resume" in command(*example, "--name=spirals", "--model.width=8", expect=2).err


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("config", ["spirals.yaml", "waves.yaml"])
def test_the_examples_resume_exactly_after_a_kill(example, config, ranks):
    arguments = ["fit", f"--config={config}", "--trainer.max_epochs=3", "--checkpoint.every_n_steps=7"]
    arguments.append("--trainer.limit_train_batches=20")
    job = start_command(*arguments, "--name=killed", ranks=ranks)
    job.wait_until(Path("runs/killed/checkpoints/last.ckpt").exists)
    job.kill()
    printed = start_command(*arguments, "--name=killed", ranks=ranks).finish()
    assert "Resuming" in printed and "not exact" not in printed
    start_command(*arguments, "--name=unbroken", ranks=ranks).finish()
    assert_same_run("runs/killed", "runs/unbroken")


class Careless(LightningModule):
    def __init__(self, hidden=4, keeps_an_array=False):
        super().__init__()
        self.save_hyperparameters()
        self.hparams.update(activation=nn.ReLU(), scale=np.float64(2))
        self.layers = nn.Sequential(nn.Linear(2, hidden), nn.Linear(hidden, 1))

    def training_step(self, batch):
        return self.layers(batch[0]).square().mean()

    def validation_step(self, batch):
        self.log_dict({"val_loss": (loss := self.training_step(batch)), "val_rmse": loss.sqrt()})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["mine"] = np.ones(2) if self.hparams.keeps_an_array else None


class CarelessData(LightningDataModule):
    def __init__(self, root: Path = Path("data")):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.ones(8, 2)), 4)

    val_dataloader = train_dataloader


CARELESS = {"model": Careless, "data": CarelessData, "trainer.max_epochs": 1}


def test_usual_habits_keep_a_run_from_nothing(capsys):
    run = lt.fit(CARELESS, name="a")
    assert "val_loss" in (printed := capsys.readouterr()).out and "val_rmse" in printed.out and printed.err == ""
    saved = checkpoint_of(run.path, "best")
    assert saved["hyper_parameters"] == {"hidden": 4, "keeps_an_array": False, "scale": 2.0}
    assert saved["datamodule_hyper_parameters"]["root"] == "data"
    assert lt.fit(CARELESS, {"trainer.max_epochs": 2}, name="a").latest["step"] == 4
    assert [axes.get_title() for axes in run.plot().axes] == ["loss", "rmse"]


def test_another_architecture_is_refused_before_the_folder_changes():
    config = (lt.fit(CARELESS, name="a").path / "config.yaml").read_text()
    with pytest.raises(lt.InputError, match=r"model\.hidden was 4 and is now 5, .* --fresh"):
        lt.fit(CARELESS, {"model.hidden": 5, "trainer.max_epochs": 2}, name="a")
    assert Path("runs/a/config.yaml").read_text() == config


def test_state_that_cannot_be_loaded_is_named_at_the_first_save(capsys):
    assert lt.fit(CARELESS, {"model.keeps_an_array": True}).status == "finished"
    assert "numpy.ndarray, so it cannot be loaded safely" in capsys.readouterr().err


class Late(Careless):
    """Makes its layers as late as Lightning allows, logs by step and by epoch, and draws."""

    def __init__(self, lr=0.1, is_scheduled=False):
        LightningModule.__init__(self)
        self.lr, self.is_scheduled, self.head, self.layers = float(lr), is_scheduled, nn.LazyLinear(1), None

    def configure_model(self):
        if self.layers is None:
            self.layers = nn.Sequential(nn.Linear(2, 3), self.head)
            self.layers(torch.ones(1, 2))

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch), on_step=True, on_epoch=True)
        self.log("rate", self.trainer.optimizers[0].param_groups[0]["lr"] if self.trainer.optimizers else 0.0)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 100)] * self.is_scheduled

    def on_save_checkpoint(self, checkpoint):
        pass

    def draw_figures(self, datamodule, folder):
        (folder / "mine.txt").write_text("drawn")


LATE = CARELESS | {"model": Late}


def test_layers_that_are_made_late_get_their_weights_to_evaluate():
    run = lt.fit(LATE)
    assert (run.path / "figures/mine.txt").exists()
    for source in (LATE, run.path / "config.yaml"):
        assert lt.validate(source)["val_loss_epoch"] == pytest.approx(run.best["val_loss_epoch"])
    report = lt.report([run, lt.fit(LATE, {"model.lr": 0.01})])
    assert [axes.get_title() for axes in report.plot().axes] == ["loss", "rate"] and "<strong>" in report._repr_html_()


@pytest.mark.parametrize("is_scheduled", [False, True])
def test_a_changed_rate_takes_effect_also_under_a_scheduler(is_scheduled):
    changed = {"model.is_scheduled": is_scheduled, "model.lr": 0.05, "trainer.max_epochs": 3}
    lt.fit(LATE, {"model.is_scheduled": is_scheduled}, name="a")
    resumed, unbroken = lt.fit(LATE, changed, name="a"), lt.fit(LATE, changed, name="b")
    assert resumed.latest["rate"] == pytest.approx(unbroken.latest["rate"])


def test_a_mistake_in_a_constructor_is_located():
    with pytest.raises(lt.InputError, match=r"could not convert .*test_own_workload\.py, line \d+"):
        lt.fit(LATE, {"model.lr": "high"})
