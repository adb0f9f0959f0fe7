"""The source files, and the modules that they are once installed."""

from tests.support import ROOT

FOLDERS = ("lightning_tasks", "callbacks", "configs", "datamodules")


def module_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ("lightning_tasks", *parts[parts[0] == "lightning_tasks" :])


SOURCES = {module_of(path): path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")}
