"""Reading a distilled policy from a checkpoint or from an exported file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_tasks.components.state_dicts import WeightsFile, open_weights, refuse_non_finite, with_prefix
from lightning_tasks.core.errors import InputError, SettingError, suggest
from lightning_tasks.memory.distilled.policy import DistilledPolicy, Tuning, tuning_of
from lightning_tasks.memory.language_model import ModelIdentity
from lightning_tasks.storage.checkpoint_format import ENTRY, Weights

DISTILLED_TASK, WORKLOAD = "DistilledMemoryTask", "distilled_memory"
OPERATION = ("cache_size", "interval")
DESCRIBED = ("language_model", *OPERATION)  # what our files record about a policy
SIGNATURE = "weights_signature"  # they record this too, once the language model has been loaded


@dataclass(frozen=True)
class SavedDistilled:
    """A saved distilled policy. ``scorer`` is a ``TokenScorer``'s state dict, and ``mean`` is the search's mean."""

    path: Path
    scorer: dict[str, Tensor]
    mean: Tensor
    settings: dict[str, Any]
    made_for: ModelIdentity
    weights_name = "live"

    def policy(self, **overrides: Any) -> DistilledPolicy:
        if key := next((key for key in overrides if key not in OPERATION), None):
            raise SettingError(key, f"is not a setting of a distilled policy. {suggest(key, OPERATION)}")
        settings = {key: self.settings[key] for key in OPERATION} | overrides
        return DistilledPolicy(self.scorer, tuning=tuning_of(self.mean), made_for=self.made_for, **settings)


def read_distilled(path: Path, weights: Weights = "auto") -> SavedDistilled:
    if (saved := distilled_in(open_weights(path, DISTILLED_TASK, weights))) is None:
        raise InputError(f"{path}: holds no distilled policy. Give a run of memory-distill.yaml, or its export.")
    return saved


def distilled_in(file: WeightsFile) -> SavedDistilled | None:
    """Return the distilled policy in a file that was opened for its task, or None if the file holds something else."""
    path = file.path
    if file.kind == "checkpoint":
        scorer, mean = with_prefix(file.state, "scorer."), file.state.get("search.mean")
        settings = file.content[ENTRY][WORKLOAD]["settings"]
    elif "quantiles" in file.content:
        scorer, mean, settings = file.state, file.state.get("tuning"), file.settings
        if not settings.keys() >= set(DESCRIBED):
            raise InputError(
                f"{path.with_suffix('.json')}: must describe {path.name}. Keep the two files together, or export again."
            )
    else:
        return None
    named = {name: scorer[name] for name in ("weight", "bias", "quantiles") if name in scorer}
    shapes = [part.shape if name == "bias" else part.shape[:-1] for name, part in named.items()]  # (layers, heads)
    fits = len(shapes) == 3 and len(set(shapes)) == 1 and len(shapes[0]) == 2
    if not fits or mean is None or mean.shape != (len(Tuning()),):
        raise InputError(f"{path}: its tensors are not those of a distilled policy. Export it again, or use its run.")
    refuse_non_finite(named | {"tuning": mean}, path)
    made_for = ModelIdentity(settings["language_model"], settings.get(SIGNATURE))
    return SavedDistilled(path, named, mean, {key: settings[key] for key in DESCRIBED}, made_for)
