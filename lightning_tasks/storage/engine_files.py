"""Which files are the model files of KataGo's engine, which stand in for a Go checkpoint. No torch is imported."""

import zipfile
from pathlib import Path


def is_engine_file(path: Path) -> bool:
    """By its ending, as the engine knows them. A checkpoint, which is a zip, may be called ``.bin`` too."""
    has_ending = path.name.lower().endswith((".bin.gz", ".bin", ".txt.gz", ".txt"))
    return has_ending and not path.is_dir() and not (path.suffix.lower() == ".bin" and zipfile.is_zipfile(path))
