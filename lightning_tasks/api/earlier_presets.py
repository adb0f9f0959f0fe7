"""A run that began under a preset's earlier recipe goes on under it, with the same command."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_tasks.api.options import Request, flat
from lightning_tasks.api.presets import presets
from lightning_tasks.api.settings import Settings
from lightning_tasks.runtime.checkpoint_format import ENTRY, read_checkpoint
from lightning_tasks.runtime.console import say
from lightning_tasks.runtime.errors import InputError
from lightning_tasks.runtime.run_folder import RunFolder

# For a preset: the one that has its earlier recipe, and a setting with the value that tells that recipe's runs.
_EARLIER = {"go.yaml": ("go-sgd.yaml", "model.optimizer", "sgd")}


def as_run_began(request: Request, settings: Settings, folder: RunFolder) -> Settings:
    """The request's settings, or those on the earlier recipe if the run that is to go on has that."""
    first = request.configs[0] if request.configs else None
    if first is None or first.name not in _EARLIER or first != presets()[first.name]:
        return settings
    earlier, key, value = _EARLIER[first.name]
    on_top = [option for option in request.options if option.layer > 0]
    if key not in flat(settings.config()) or any(option.key == key for option in on_top):
        return settings
    if not (stored := _stored_settings(folder, settings.ckpt_path)) or stored.get(key, value) != value:
        return settings
    say(f"This run has the recipe of {earlier}, and goes on with it. A new one gets that of {first.name}.")
    return Settings([*Request.of([earlier]).options, *on_top])


def _stored_settings(folder: RunFolder, ckpt_path: str | None) -> dict[str, Any]:
    named = [] if ckpt_path in (None, "last", "best") else [Path(str(ckpt_path))]
    for path in [*folder.checkpoints.candidates(), *named]:
        with suppress(InputError):  # resuming will say what is wrong with it
            return flat(read_checkpoint(path).get(ENTRY, {}).get("config", {}))
    return {}
