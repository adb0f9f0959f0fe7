"""What the server that forks the tests' processes does once, so that none of them has to."""

import gc

import timm  # noqa: F401
import torch._dynamo
import torch.utils.tensorboard  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401

import lightning_tasks.api.training
import lightning_tasks.go.commands.loop
import lightning_tasks.go.commands.training_folder  # noqa: F401
import tests.processes  # noqa: F401
from lightning_tasks.settings.options import ConfigSources
from lightning_tasks.settings.settings import Settings
from tests.support import WORKLOADS, stub_figures

stub_figures(setattr)
for workload in WORKLOADS:
    Settings(ConfigSources.of([f"{workload}.yaml"], []).options)  # imports its classes, and builds their parsers
gc.freeze()
