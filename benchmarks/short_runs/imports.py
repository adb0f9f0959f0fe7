"""The slow imports, which a server that forks processes does once, so that none of them has to."""

import gc
from contextlib import suppress
from importlib import import_module

from benchmarks.short_runs.inputs import WORKLOADS
from lightning_tasks import InputError
from lightning_tasks.settings.options import ConfigSources
from lightning_tasks.settings.settings import Settings

OURS = ("api.training", "go.commands.loop", "go.commands.training_folder")
OF_EXTRAS = ("timm", "transformers.models.llama.modeling_llama")

for name in ("torch._dynamo", "torch.utils.tensorboard", *(f"lightning_tasks.{name}" for name in OURS)):
    import_module(name)
for name in OF_EXTRAS:
    with suppress(ImportError):
        import_module(name)
for workload in WORKLOADS:
    with suppress(InputError):  # its extra is not installed
        for section in Settings(ConfigSources.of([f"{workload}.yaml"], []).options).sections.values():
            section.cls  # noqa: B018 - which imports it
gc.freeze()
