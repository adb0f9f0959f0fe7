"""Three projects in the style of Lightning's examples, and LightningCLI itself, which saves their configs."""

import os
import runpy
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from unittest.mock import patch

import yaml
from lightning.pytorch import Callback

SCRIPTS = Path(__file__).parent / "scripts"
_TRAINER = {"max_epochs": 3, "log_every_n_steps": 4, "accelerator": "cpu", "enable_progress_bar": False}


def spec(class_path, **arguments):
    return {"class_path": class_path, "init_args": arguments}


_CONFIGS = {
    "classifier": {
        "model": {"width": 8},
        "optimizer": spec("AdamW", lr=0.05),
        # Its threshold is never met, so it steps down at every epoch but the first.
        "lr_scheduler": spec("ReduceLROnPlateau", monitor="train_loss", patience=0, factor=0.5, threshold=0.99),
        "trainer": {
            "logger": spec("CSVLogger", save_dir="."),
            "callbacks": [spec("EarlyStopping", monitor="val_loss"), spec("LearningRateMonitor")],
        },
    },
    "gan": {
        "model": spec("__main__.GAN", latent_dim=3) | {"dict_kwargs": {"note": "a: b"}},
        "data": "shapes.Shapes",
        "trainer": {"callbacks": [spec("__main__.ImageSampler", latent_dim=3)]},
    },
    "finetuner": {
        "model": spec(
            "__main__.Finetuner",
            backbone=spec("__main__.Backbone", channels=3),
            optimizer=spec("torch.optim.SGD", lr=0.1, momentum=0.9),
            scheduler=spec("torch.optim.lr_scheduler.StepLR", step_size=5, gamma=0.7),
        ),
        "data": "shapes.Shapes",
        "trainer": {"callbacks": [spec("__main__.Writer", path="written.pt")]},
    },
}
NAMES = list(_CONFIGS)
# What a user adds for the classes that the config does not name.
_CLASSES = {
    "classifier": ["--model=classifier.Classifier", "--data=shapes.Shapes"],
    "gan": ["--model=gan.GAN"],
    "finetuner": ["--model=finetuner.Finetuner"],
}
SAVED = "lightning_logs/version_0/config.yaml"


def copy_scripts():
    shutil.copytree(SCRIPTS, Path.cwd(), dirs_exist_ok=True)
    sys.path.append(str(Path.cwd()))


def lightning_cli(name, *args):
    """``python NAME.py ARGS``."""
    with patch.object(sys, "argv", ["", *map(str, args)]), warnings.catch_warnings(action="ignore"):
        return runpy.run_path(f"{name}.py", run_name="__main__")["cli"]


def fit_with_lightning(name, *more):
    copy_scripts()
    config = _CONFIGS[name] | {"seed_everything": 7, "trainer": _TRAINER | _CONFIGS[name]["trainer"]}
    Path("first.yaml").write_text(yaml.safe_dump(config))
    return lightning_cli(name, "fit", "--config=first.yaml", *more)


def ours(name):
    return [f"--config={SAVED}", *_CLASSES[name]]


class Accident(Callback):
    """Signals a rank and its workers, at the epoch and the batch that the file ``accident`` names."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if Path("accident").exists():
            epoch, index, name = Path("accident").read_text().split()
            if (trainer.current_epoch, batch_idx) == (int(epoch), int(index)):
                # From another process, as a scheduler's would be.
                subprocess.run(["bash", "-c", f"kill -s {name} -- -{os.getpgrp()}"], start_new_session=True, check=True)
