"""``presets [NAME]``."""

from lightning_tasks.core.errors import InputError
from lightning_tasks.settings.presets import find_preset, presets, suggest_preset, summary


def run(command: str, args: list[str]) -> None:
    """List the presets, or print one."""
    if {"-h", "--help"} & set(args):
        print("usage: lightning-tasks presets [NAME]\n\nList the packaged configs, or print one to save and edit.")
    elif not args:
        width = max(map(len, presets()))
        for name, path in presets().items():
            print(f"{name:<{width}}  {summary(path)}")
    elif len(args) > 1:
        raise InputError(f"{args[1]}: presets takes at most one name.")
    elif preset := find_preset(args[0]):
        print(preset.read_text(encoding="utf-8"), end="")
    else:
        raise InputError(f"{args[0]}: no such preset. {suggest_preset(args[0])}")
