"""What produced a run: the command, versions, devices and the state of the working folder's git checkout."""

import hashlib
import platform
import subprocess
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

import lightning_tasks
from lightning_tasks.components.devices import device_name


def describe_invocation(command: list[str], trainer: Trainer) -> dict[str, Any]:
    """Return the record for provenance.json. Uncommitted changes may hold a key, so only their hash is kept."""
    device = trainer.strategy.root_device
    commit = _git("rev-parse", "HEAD").strip()
    diff = _git("diff", "--no-ext-diff", "--no-textconv", "HEAD") if commit else ""
    changes = (
        {
            "changed_files": _git("diff", "--name-only", "-z", "HEAD").split("\0")[:-1],
            "diff_sha256": hashlib.sha256(diff.encode()).hexdigest(),
        }
        if diff
        else {}
    )
    return {
        "command": command,
        "working_folder": str(Path.cwd()),
        "home": str(Path.home()),
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {
            "python": platform.python_version(),
            "lightning-tasks": lightning_tasks.__version__,
            **{package: version(package) for package in ("torch", "lightning", "numpy")},
        },
        "platform": platform.platform(),
        "devices": {
            "type": device.type,
            "name": device_name(trainer) if device.type == "cuda" else platform.machine(),
            "per_node": trainer.num_devices,
            "nodes": trainer.num_nodes,
            "threads": torch.get_num_threads(),
        },
        "git": {"commit": commit, "dirty": bool(diff), **changes} if commit else None,
    }


def _git(*arguments: str) -> str:
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace")
