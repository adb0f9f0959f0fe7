"""What SWASnapshots and EMA share: an average of the weights that lives in the callback, never in the module."""

from typing import Any

from torch import Tensor, nn

from lightning_tasks.callbacks.config import EMAConfig, SWASnapshotsConfig
from lightning_tasks.callbacks.coordinator import CooperatingCallback, Coordinator
from lightning_tasks.callbacks.shadow_weights import ShadowWeights, named_tensors
from lightning_tasks.core.errors import InputError, SettingError, suggest


class AveragingCallback(CooperatingCallback):
    """A subclass's ``fraction`` says when and how far the average moves. Under Lookahead it waits for a sync."""

    weights_name = "averaged"

    def __init__(self, config: EMAConfig | SWASnapshotsConfig) -> None:
        if config.modules == []:
            raise SettingError("modules", "is empty. Give a list of submodules, such as [generator].")
        self.config = config
        super().__init__()
        self.validate = config.validate

    def reset(self) -> None:
        self.average = ShadowWeights(with_buffers=True, within=self.config.modules)
        self.updates = 0
        self.steps_since_update = 0
        self.samples_since_update = 0

    def fraction(self) -> float | None:
        """Return how far the average moves towards the live weights now, or None to wait."""
        raise NotImplementedError

    def read_optimizer(self, loop: Coordinator) -> None:
        paths = [path for path, _ in loop.module.named_modules(remove_duplicate=False) if path]
        for path in self.config.modules or ():
            if path not in paths:
                hint = suggest(path, [known for known in paths if known.count(".") <= path.count(".")])
                raise SettingError("modules", f"the module has no part called {path}. {hint}")

    def start(self, loop: Coordinator) -> None:
        self.average.bind(loop.module, add_missing=False)

    def before_batch(self, loop: Coordinator) -> None:
        if loop.trainer.global_step >= self.config.start_step and (loop.batch_index == 0 or not self.average.tensors):
            self.average.bind(loop.module, add_missing=True)

    def after_step(self, loop: Coordinator) -> None:
        if not self.average.tensors:
            return
        self.steps_since_update += 1
        self.samples_since_update += loop.counters.step_samples
        if loop.weights_settled and (fraction := self.fraction()) is not None:
            self.average.move_towards_live(fraction, self.config.average_buffers)
            self.updates += 1
            self.steps_since_update = self.samples_since_update = 0

    def weights(self) -> ShadowWeights | None:
        return self.average if self.updates else None

    def averaged_state_dict(self, module: nn.Module) -> dict[str, Tensor]:
        """Return the module's state dict with the average in place of the live weights, as copies."""
        if not self.updates:
            raise InputError(f"{type(self).__name__} has not averaged anything yet. Train longer, or average sooner.")
        state = module.state_dict()
        fitted = self.average.fitted_to(named_tensors(module))
        state.update({name: tensor.to(state[name], copy=True) for name, tensor in fitted.items()})
        return state

    def copy_to(self, module: nn.Module) -> None:
        """Overwrite the module's weights with the average."""
        module.load_state_dict(self.averaged_state_dict(module))

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": self.average.tensors,
            "updates": self.updates,
            "steps_since_update": self.steps_since_update,
            "samples_since_update": self.samples_since_update,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.average.tensors, self.updates = dict(state["weights"]), state["updates"]
        self.steps_since_update, self.samples_since_update = state["steps_since_update"], state["samples_since_update"]
