"""``python -m tests.release FOLDER`` pins the present code as a release. A pinned folder is never written again."""

import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import yaml

from tests.release import runs, surface

torch.set_num_threads(1)
folder = Path(sys.argv[1]).absolute()
folder.mkdir(parents=True)
runs.store_runs(folder)
with TemporaryDirectory() as scratch, chdir(scratch):
    for part in (surface.signatures, surface.flags, surface.presets, surface.folders):
        text = yaml.safe_dump(part(), sort_keys=False, default_flow_style=None, width=120)
        (folder / f"{part.__name__}.yaml").write_text(text)
