"""What is stored or handed on holds no secret, and not the user's home folder."""

import shutil
import zipfile
from pathlib import Path

import pytest
import yaml

import lightning_tasks as lt
from benchmarks.short_runs.inputs import QUICK_GO, SAMPLE_FILES
from lightning_tasks.core.privacy import Secrets
from lightning_tasks.datamodules import GoDataModule
from tests.own_project.support import Data, Net
from tests.support import ROOT, quiet_trainer

SECRET = "made-up-value-5151"


class WithAccount(Net):
    def __init__(self, login: str, api_key: str, pad_token: str):
        super().__init__()
        self.save_hyperparameters()
        assert login.startswith(SECRET) and api_key == "typed-literally"


def files_with(text, folder):
    return [str(path) for path in Path(folder).rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


@pytest.mark.slow
def test_no_file_of_a_run_holds_a_secret_and_a_new_one_is_no_change(command, monkeypatch):
    monkeypatch.setenv("DATA_TOKEN", SECRET)
    model = {
        "class_path": f"{__name__}.WithAccount",
        "init_args": {"login": "${oc.env:DATA_TOKEN}", "pad_token": "<pad>"},
    }
    trainer = {"logger": {"class_path": "CSVLogger", "init_args": {"save_dir": "runs/logs"}}}
    config = {"model": model, "data": f"{Data.__module__}.Data", "trainer": trainer}
    Path("mine.yaml").write_text(yaml.safe_dump(config))
    fit = ["fit", "--config=mine.yaml", "--model.api_key", "typed-literally"]
    command(*fit, "--trainer.max_epochs=1")
    monkeypatch.setenv("DATA_TOKEN", f"{SECRET}-rotated")
    assert "Resuming" in command(*fit, "--trainer.max_epochs=2").out
    assert files_with(SECRET, "runs") == files_with("typed-literally", "runs") == []
    (stored,) = Path("runs").glob("*/config.yaml")
    assert "typed" not in str(stored) and "pad_token: <pad>" in stored.read_text()
    monkeypatch.setenv("API_KEY", "typed-literally")
    command("fit", "--config", stored, "--name=again")


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("DATABASE_URL", "postgres://me:hunter2@db/x", True),
        ("ANYTHING", "hf_a1B2c3D4e5F6g7H8i9J0k1L2", True),
        ("WANDB_API_KEY", "not-very-random", True),
        ("OPENAI_KEY", "3f2b8c1e-4f2a-11ee-be56-0242ac120002", True),
        ("BACKBONE", "vit_base_patch16_224.augreg2_in21k", False),
        ("LABEL_KEY", "category_id", False),
        ("GOOGLE_APPLICATION_CREDENTIALS", str(ROOT / "setup.cfg"), False),
    ],
)
def test_which_variables_are_secrets(monkeypatch, name, value, is_secret):
    monkeypatch.setenv(name, value)
    assert Secrets({}).masked({"a": [value]}) == {"a": [f"${{oc.env:{name}}}" if is_secret else value]}


@pytest.mark.parametrize(
    ("key", "value", "is_secret"),
    [
        ("github_token", "ghp_madeUpValueWithoutAnyDigit", True),
        ("wandb_key", "0123456789abcdef0123456789abcdef01234567", True),
        ("gitlab_pat", "glpat-a1B2c3-D4e5F6g7_H8i9J", True),
        ("Authorization", "Bearer made-up", True),
        ("X-Api-Key", "made-up", True),
        ("pad_token", "<|reserved_special_token_0|>", False),
        ("image_key", "observation.images.camera_1", False),
        ("revision", "0123456789abcdef0123456789abcdef01234567", False),
    ],
)
def test_which_settings_are_secrets(key, value, is_secret):
    config = {"model": {"headers": {key: value}}}
    assert (value not in str(Secrets(config).masked(config))) == is_secret


@pytest.mark.slow
def test_a_checkpoint_has_no_home_path_and_still_finds_its_data(monkeypatch, tmp_path):
    home = tmp_path / "some-user"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    rows = shutil.copy(SAMPLE_FILES[0], home)
    run = lt.fit("go.yaml", QUICK_GO | {"data.path": rows, "trainer.max_steps": 1})
    assert files_with("some-user", run.path / "checkpoints") == []
    monkeypatch.setenv("HOME", str(tmp_path / "a-colleague"))
    assert lt.validate(run)["val/loss"] == pytest.approx(run.best["val/loss"])
    assert lt.fit("go.yaml", QUICK_GO | {"data.path": rows, "trainer.max_steps": 2}).path == run.path


@pytest.mark.slow
def test_an_exported_program_has_no_source_paths():
    trainer = quiet_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(lt.GoTask("b1c6nbt"), GoDataModule(SAMPLE_FILES[0], batch_size=2))
    trainer.save_checkpoint("a.ckpt")
    with zipfile.ZipFile(lt.export("a.ckpt", "a.pt2")) as archive:
        assert [
            name for name in archive.namelist() if b".py" in archive.read(name) and b"File " in archive.read(name)
        ] == []
    assert files_with(str(ROOT), ".") == []
