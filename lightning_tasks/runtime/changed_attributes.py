"""What training has changed on a module besides its tensors: a thawed backbone, a layer's mode, a scheduled number.

A resumed run does not go through the hooks that made these changes.
"""

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from torchmetrics import Metric

from lightning_tasks.runtime import internals

Key = tuple[str, str]  # a holder's path, and its attribute
_FLAGS = ("training", "track_running_stats")
_ABSENT, _OBJECT = ("absent",), "object"


class ChangedAttributes:
    """Tracks flags and the LightningModule's own numbers at all times, and other values between epochs.

    Within an epoch those often describe a layer's cache, which a resumed run has yet to fill.

    Args:
        trainer: At the start of ``fit``.
        only_weights: Keep to ``requires_grad``, for a task that saves its own state.
    """

    def __init__(self, trainer: Trainer, only_weights: bool) -> None:
        self.trainer, self.only_weights = trainer, only_weights
        self._initial = self._flags()
        self._lists = [name for name, value in self._own() if type(value) is list and not value]
        self._watched: dict[Key, Any] | None = None

    def watch(self) -> None:
        """Start noting changes of the other values, until ``stop_watching``."""
        if self._watched is None and not self.only_weights:
            self._watched = self._values()

    def stop_watching(self) -> None:
        self._note_changes()
        self._watched = None

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """Ignore the changes within a block, which a resumed run makes again by itself."""
        self.stop_watching()
        before = self._flags()
        yield
        self._initial |= {key: flag for key, flag in self._flags().items() if flag != before.get(key)}

    def state(self) -> list[tuple[Key, Any, Any]]:
        """Return each changed attribute, with its initial and its present value."""
        self._note_changes()
        now = self._values(emptied=True) | self._flags()
        return sorted(
            (key, initial, now[key])
            for key, initial in self._initial.items()
            if key in now and now[key] != initial and not _is_object(now[key])
        )

    def filled_lists(self) -> list[str]:
        """Return the lists in which the module collects an epoch's outputs.

        They may be of any size, and are not saved.
        """
        begun = {*self._lists, *(name for path, name in self._initial if path == "model")}
        return [f"self.{name}" for name, value in self._own() if name in begun and type(value) is list and value]

    def restore(self, changes: list[tuple[Key, Any, Any]]) -> None:
        """Set the changed attributes again, except those to which the user has since given another initial value."""
        now, holders = self._values() | self._flags(), dict(self._holders())
        weights = dict(self.trainer.lightning_module.named_parameters())
        for (path, name), initial, value in changes:
            self._initial[path, name] = initial
            if now.get((path, name), _ABSENT) != initial:
                continue
            if name == "requires_grad" and path in weights:
                weights[path].requires_grad_(value)
            elif path in holders:
                holders[path][name] = value

    def _note_changes(self) -> None:
        if (before := self._watched) is None:
            return
        changed = {key: value for key, value in self._values().items() if before.get(key, _ABSENT) != value}
        # Beside a new object, which is not saved, a plain value may be the mark that it has been made.
        rebuilt = {path for (path, _), value in changed.items() if _is_object(value)}
        for key in changed:
            if key[0] not in rebuilt and not _is_object(initial := before.get(key, _ABSENT)):
                self._initial.setdefault(key, initial)

    def _own(self) -> list[tuple[str, Any]]:
        attributes = {} if self.only_weights else vars(self.trainer.lightning_module)
        return [(name, value) for name, value in attributes.items() if not name.startswith("_")]

    def _holders(self) -> Iterator[tuple[str, MutableMapping[str, Any]]]:
        if self.only_weights:
            return
        module, data = self.trainer.lightning_module, internals.datamodule_of(self.trainer)
        for path, layer in module.named_modules(prefix="model"):
            if not isinstance(layer, Metric):
                yield path, vars(layer)
        yield "model hparams", module.hparams
        if data is not None:
            yield from (("data", vars(data)), ("data hparams", data.hparams))

    def _flags(self) -> dict[Key, Any]:
        module = self.trainer.lightning_module
        flags = {(path, "requires_grad"): weight.requires_grad for path, weight in module.named_parameters()}
        flags |= {
            (path, name): attributes[name]
            for path, attributes in self._holders()
            for name in _FLAGS
            if name in attributes
        }
        flags |= {("model", name): value for name, value in self._own() if type(value) in (int, float)}
        for path, mode in ({} if self.only_weights else internals.modes_before_validation(self.trainer)).items():
            if (key := (f"model.{path}".removesuffix("."), "training")) in flags:
                flags[key] = mode
        return flags

    def _values(self, emptied: bool = False) -> dict[Key, Any]:
        return {
            (path, name): _seen_as(value, emptied)
            for path, attributes in self._holders()
            for name, value in attributes.items()
            if not str(name).startswith("_") and name not in _FLAGS
        }


def _seen_as(value: Any, emptied: bool) -> Any:
    """Return a value as it is compared and saved. A list that collects an epoch's outputs is saved empty."""
    if type(value) in (list, dict) and (emptied or not value):
        return type(value)()
    return value if value is None or type(value) in (bool, int, float, str) else (_OBJECT, id(value))


def _is_object(seen: Any) -> bool:
    return isinstance(seen, tuple) and seen[0] == _OBJECT
