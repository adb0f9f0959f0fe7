"""A stage's overrides put onto a module or DataModule, and taken off again."""

from collections.abc import Iterable, Mapping
from typing import Any

from lightning_tasks.core.config import Configured
from lightning_tasks.core.errors import SettingError, suggest
from lightning_tasks.runtime.hooks import data_hooks, task_hooks


class Overridable:
    """Changes the target's ``staged_settings``, and then calls its ``settings_changed``.

    A built-in task or DataModule gets a new config. On a user's, the attributes and ``hparams`` entries are set.

    Args:
        section: data or model.
        target: The object, with its settings as they were configured.
        overrides: Those of each stage.
    """

    def __init__(self, section: str, target: Any, overrides: Iterable[Mapping[str, Any]]) -> None:
        self.section, self.target, self.overrides = section, target, list(overrides)
        self._hooks = task_hooks(target) if section == "model" else data_hooks(target)
        self._hparams = {} if target is None else target.hparams
        self._declared = target.config.names() if isinstance(target, Configured) else []
        self._configured: dict[str, Any] = {}
        for index, names in enumerate(self.overrides):
            for name in names:
                self._refuse_unknown(f"stages[{index}].{section}.{name}", name)
                if name in self._declared:
                    self._configured[name] = getattr(target.config, name)
                else:
                    self._configured[name] = self._hparams[name] if name in self._hparams else getattr(target, name)

    def apply(self, index: int | None) -> None:
        """Put a stage's settings in force, or with None the configured ones."""
        if not self._configured:
            return
        values = self._configured | dict({} if index is None else self.overrides[index])
        declared = {name: values.pop(name) for name in self._declared if name in values}
        for name, value in values.items():
            if name in self._hparams:
                self._hparams[name] = value
            if hasattr(self.target, name):
                setattr(self.target, name, value)
        try:
            if declared:
                self.target.config = self.target.config.changed(**declared)
            self._hooks.settings_changed()
        except SettingError as error:
            raise SettingError(f"stages[{index}].{self.section}.{error.key}", error.problem) from error

    def _refuse_unknown(self, key: str, name: str) -> None:
        if self.target is None:
            raise SettingError(key, "there is no DataModule to set it on. Pass one to fit instead of loaders.")
        known = self._hooks.staged_settings
        if known is None:
            known = [*self._hparams, *(attribute for attribute in vars(self.target) if not attribute.startswith("_"))]
            known += [name] if hasattr(self.target, name) else []
        if name not in known:
            raise SettingError(key, f"a stage cannot set this on {type(self.target).__name__}. {suggest(name, known)}")
