"""The built-in data. README.md beside this file says where it comes from."""

from pathlib import Path

SAMPLES = Path(__file__).parent
