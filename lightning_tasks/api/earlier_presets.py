"""A run that began under a preset's earlier recipe goes on under it, with the same command."""

from dataclasses import replace

from lightning_tasks.api.config_file import read_config
from lightning_tasks.api.identity import flat
from lightning_tasks.api.options import Request
from lightning_tasks.api.presets import presets
from lightning_tasks.runtime.console import say
from lightning_tasks.runtime.errors import InputError
from lightning_tasks.runtime.run_folder import RunFolder

# For a preset: the one that has its earlier recipe, and a setting with the value that tells that recipe's runs.
_EARLIER = {"go.yaml": ("go-sgd.yaml", "model.optimizer", "sgd")}


def as_run_began(request: Request, folder: RunFolder) -> Request | None:
    """The same request on the earlier recipe, if the folder's run is of that."""
    first = request.configs[0] if request.configs else None
    if first is None or first.name not in _EARLIER or first != presets()[first.name]:
        return None
    earlier, key, value = _EARLIER[first.name]
    on_top = [option for option in request.options if option.layer > 0]
    if not folder.checkpoints.candidates() or any(option.key == key for option in on_top):
        return None
    try:
        if flat(read_config(folder.config)).get(key, value) != value:
            return None
    except (InputError, AttributeError):  # its checkpoint will tell what is wrong
        return None
    say(f"This run has the recipe of {earlier}, and goes on with it. --fresh starts one with that of {first.name}.")
    return replace(request, options=[*Request.of([earlier]).options, *on_top])
