"""Reference values and short runs."""

import numpy as np
import torch

from tests.support import DATA, as_options

WEIGHTS = DATA / "lorenz/unet_one_step.pth"

# The default preset with a small U-Net that has batch statistics and dropout, and a stage edge after four steps.
QUICK_LORENZ = {
    "model.name": "unet",
    "model.network_args": "{passes: 1}",
    "model.dropout": "true",
    "data.sites": 8,
    "data.members": 4,
    "data.val_members": 3,
    "data.snapshots": 7,
    "data.batch_size": 3,
    "data.val_batch_size": 5,
    "data.time_step": 0.025,
    "data.snapshot_steps": 2,
    "trainer.check_val_every_n_epoch": 1,
    "stages": "[{epochs: 1, lr: 0.01, data: {rollout: 1}}, {epochs: 2, lr: [0.001, 0], data: {rollout: 3},"
    " model: {batch_statistics: false}, from_best: true, fresh_optimizer: true, fresh_best: true}]",
}


def quick_lorenz(*more):
    """The arguments of a short run, after the command's name."""
    return ["--config=lorenz.yaml", *as_options(QUICK_LORENZ), *map(str, more)]


def reference(name):
    with np.load(DATA / f"lorenz/{name}.npz") as file:
        return dict(file)


def assert_close(actual, expected, tolerance):
    """Relative to the largest expected entry, as the reference values state their tolerances."""
    actual = actual.detach().numpy() if isinstance(actual, torch.Tensor) else actual
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())
