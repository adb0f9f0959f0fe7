"""The manual's code blocks, and a user's folder in which they run quickly."""

import re
import subprocess
from pathlib import Path

import yaml

from benchmarks.short_runs.inputs import SAMPLE_FILES
from lightning_tasks.settings.config_file import read_config
from lightning_tasks.settings.presets import presets
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

_GO = {"data": {"path": str(SAMPLE_FILES[0]), "batch_size": 8, "val_max_rows": 8}, "trainer": {"max_steps": 2}}
_LORENZ = {"data": {"members": 4, "val_members": 2}, "trainer": {"max_steps": 2}}
_SHORT_SPINUP = {"members": 2, "val_members": 1, "spinup": 0, "snapshots": 12}
_ONE_BATCH = {"limit_train_batches": 1, "check_val_every_n_epoch": 7}  # so that the last stage is reached
_VISION = {"model": {"name": "small16", "pretrained": False, "network_args": {"width": 4}}, "trainer": {"max_steps": 2}}
_HAND = {"model": {"num_layers": 1, "width": 16, "max_length": 200, "sample_pictures": 0}, "data": {"val_size": 2}}
_SHORTER = {
    "go.yaml": _GO,
    "go-finetune.yaml": {"data": {"batch_size": 4}, "trainer": {"max_steps": 2}},
    "go-distill.yaml": {"data": {"positions": 40, "batch_size": 4, "val_max_rows": 4}, "trainer": {"max_steps": 2}},
    "memory.yaml": {
        "model": {"scorer": "mlp", "population": 4},
        "data": {"batch_size": 2, "val_size": 4},
        "trainer": {"max_steps": 1},
    },
    "memory-distill.yaml": {
        "model": {"language_model": "demo", "distill_steps": 1},
        "data": {"batch_size": 1, "val_size": 1, "context_words": 40},
        "trainer": {"max_steps": 2},
    },
    "vision.yaml": _VISION | {"trainer": {"max_steps": 2, "limit_val_batches": 1}},
    "vision-finetune.yaml": _VISION | {"data": {"image_size": 8, "batch_size": 4}},
    "vision-probe.yaml": _VISION
    | {
        "model": {"name": "test_resnet", "pretrained": False, "network_args": {}},
        "data": {"image_size": 8, "batch_size": 4},
    },
    "lorenz.yaml": _LORENZ,
    "lorenz-unet.yaml": _LORENZ | {"model": {"network_args": {"passes": 1}}},
    "lorenz-general.yaml": {"data": _SHORT_SPINUP, "model": {"network_args": {"substeps": 1}}, "trainer": _ONE_BATCH},
    "lorenz-local.yaml": {"data": _SHORT_SPINUP, "trainer": {"max_steps": 2}},
    "lorenz-observed.yaml": {"data": _SHORT_SPINUP | {"filter_members": 4}, "trainer": {"max_steps": 2}},
    "handwriting.yaml": _HAND | {"trainer": {"max_steps": 2}},
    "handwriting-paper.yaml": _HAND | {"data": {"val_size": 2, "num_words": 1}, "trainer": {"max_steps": 2}},
    "handwriting-laptop.yaml": _HAND | {"trainer": {"max_steps": 2}},
}


def blocks_of(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


def file_name_of(code):
    """A block that is meant to be saved says under which name in its first line."""
    return match[1] if (match := re.match(r"# (\w+\.(py|yaml))\n", code)) else None


def save_files_of(page):
    for code in filter(file_name_of, [*blocks_of(page, "python"), *blocks_of(page, "yaml")]):
        Path(file_name_of(code)).write_text(code)


def shorten_presets():
    """A file in the working folder wins over the preset of its name, so commands and cells can stay as they are."""
    for name, changes in _SHORTER.items():
        config = read_config(presets()[name], text_levels=-1)
        for section, values in changes.items():
            config[section].get("init_args", config[section]).update(values)
        Path(name).write_text(yaml.safe_dump(config, sort_keys=False))


def commands_in(script):
    """The arguments of each call of ours, as a real shell hands them over. Another program's begin with !NAME."""
    stand_ins = r"""
        lightning-tasks() { printf '%s\0' "$@" $'\n'; }
        srun() { "$@"; }
        torchrun() { while [ "$1" != lightning_tasks ]; do shift; done; shift; lightning-tasks "$@"; }
        command_not_found_handle() { lightning-tasks "!$@"; }
        hash yes head; hashed=$(hash -l); PATH=/nowhere; eval "$hashed"
        SLURM_NNODES=2 SLURM_NTASKS_PER_NODE=4
    """
    printed = subprocess.run(["bash", "-euc", stand_ins + script], capture_output=True, text=True, check=True).stdout
    return [call.split("\0") for call in printed.split("\0\n\0")[:-1]]
