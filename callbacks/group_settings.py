"""Parameter groups by name, and their settings as the module configured them."""

from typing import Any

from lightning_tasks.core.errors import SettingError, suggest

Groups = list[dict[str, Any]]  # those of all optimisers, one after another


def group_names(groups: Groups) -> list[str]:
    """Return each group's ``name``, or its index as text if it has none."""
    return [str(group.get("name", index)) for index, group in enumerate(groups)]


def find_group(key: str, group: str, names: list[str]) -> str:
    """Return the name of the group that the setting ``key`` refers to by name or by index."""
    if group in names:
        return group
    if group.isdigit() and int(group) < len(names):
        return names[int(group)]
    raise SettingError(key, f"no parameter group is called {group}. {suggest(group, names)}")


class ConfiguredValues:
    """Remembers one setting of each group, which a schedule then overwrites at every batch.

    The value is kept in the group, so that it also covers a group added during training and saved with the optimiser.
    """

    def __init__(self, setting: str) -> None:
        self._setting, self._key = setting, f"configured_{setting}"
        self._read: list[float] = []

    def read(self, groups: Groups) -> None:
        """Note the configured values, before a checkpoint's optimiser state replaces the groups."""
        self._read = self.values(groups)

    def reassert(self, groups: Groups) -> None:
        """Put the configured values back after a checkpoint is loaded, so that the user's changes take effect."""
        for group, value in zip(groups, self._read, strict=False):
            group[self._key] = value

    def values(self, groups: Groups) -> list[float]:
        for group in groups:
            if self._key not in group:
                group[self._key] = float(group.get(self._setting) or 0.0)
        return [group[self._key] for group in groups]
