"""Public names that are imported on first use, so that importing a package costs nothing."""

import ast
import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazy_exports(package: str) -> tuple[list[str], Callable[[str], Any], Callable[[], list[str]]]:
    """Return a package's ``__all__``, ``__getattr__`` and ``__dir__``, for what it imports as ``NAME as NAME``.

    Those imports stand under ``TYPE_CHECKING``, so one list serves both type checkers and running programs.
    """
    nodes = ast.walk(ast.parse(inspect.getsource(sys.modules[package])))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    modules = {alias.name: str(node.module) for node in imports for alias in node.names if alias.asname}

    def get(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(modules[name]), name)

    return sorted(modules), get, lambda: sorted(modules)
