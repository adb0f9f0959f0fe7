"""Reading a run's provenance.json. No torch is imported."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

PROVENANCE = "provenance.json"


def read_provenance(run: Path) -> dict[str, Any]:
    """Return the record of the first invocation, with later ones under ``resumes``; empty if there is none."""
    with suppress(OSError, ValueError):
        record = json.loads((run / PROVENANCE).read_text(encoding="utf-8"))
        if isinstance(record, dict):
            return record
    return {}


def invocations(run: Path) -> list[dict[str, Any]]:
    """Return the record of each time that the run was started, in order."""
    first = read_provenance(run)
    return [first, *first.get("resumes", [])] if first else []
