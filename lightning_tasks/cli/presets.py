"""The command ``presets [NAME]``, which lists the presets or prints one."""

from lightning_tasks.core.errors import InputError
from lightning_tasks.settings.flags import Flags
from lightning_tasks.settings.presets import find_preset, presets, suggest_preset, summary


def run(command: str, args: list[str]) -> None:
    flags = Flags(command, "List the packaged configs, or print one to save and edit.")
    flags.add_argument("name", nargs="?", metavar="NAME", help="the preset to print")
    if (name := flags.read(args).name) is None:
        width = max(map(len, presets()))
        print("\n".join(f"{name:<{width}}  {summary(path)}" for name, path in presets().items()))
    elif preset := find_preset(name):
        print(preset.read_text(encoding="utf-8"), end="")
    else:
        raise InputError(f"{name}: no such preset. {suggest_preset(name)}")
