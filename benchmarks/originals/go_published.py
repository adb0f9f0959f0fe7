"""Check published engine files, as they are read here, against KataGo's own Python.

    python benchmarks/originals/go_published.py CHECKOUT NET.bin.gz [NET.bin.gz ...]

CHECKOUT is an unpacked KataGo tree of v1.17. Its Python reads no engine files, so the check has two halves. Its model
is given the weights that we read, and must compute our outputs, on positions of real 19x19 games. Its exporter then
writes that model, and the result must have the published file's weights, each under the same name.
"""

import argparse
import gzip
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import lightning_tasks as lt
from lightning_tasks.datamodules.go.rows import unpack_inputs

POSITIONS = Path(__file__).parents[2] / "tests/data/go/v1.17/sgf/ogs.npz"
MATRIX = re.compile(rb"\n(model\.[\w.]+)\n((?:\d+\n){2,6})@BIN@")


def matrices_in(contents: bytes) -> dict[bytes, bytes]:
    """Return the trunk's matrices and rotary frequencies by name. Those of the heads get norms folded in."""
    found = (match for match in MATRIX.finditer(contents) if b"_head" not in match[1])
    sized = ((match, 4 * math.prod(map(int, match[2].split()))) for match in found)
    return {match[1]: contents[match.end() : match.end() + size] for match, size in sized}


def exported_by(checkout: Path, checkpoint: dict[str, object]) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        torch.save(checkpoint, Path(scratch, "net.ckpt"))
        flags = ["-checkpoint", "net.ckpt", "-export-dir", ".", "-model-name", "net", "-filename-prefix", "net"]
        script = [sys.executable, checkout / "python/export_model_pytorch.py", *flags]
        subprocess.run(script, cwd=scratch, check=True, capture_output=True)
        return Path(scratch, "net.bin").read_bytes()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("networks", type=Path, nargs="+")
    options = parser.parse_args()
    sys.path.insert(0, str(options.checkout / "python"))
    from katago.train.model_pytorch import Model

    with np.load(POSITIONS) as file:
        inputs = unpack_inputs({name: torch.from_numpy(file[name][::40]) for name in file.files})
    for path in options.networks:
        network = lt.load(path).network
        config = {"bnorm_epsilon": 1e-4, "bnorm_running_avg_momentum": 0.001, "initial_conv_1x1": False}
        config |= network.config
        theirs = Model(config, 19).eval()
        theirs.load_state_dict(network.state_dict())
        ours, expected = network(*inputs)[0], theirs(inputs.planes, inputs.global_inputs)[0]
        worst = max(float((a - b).abs().max()) for a, b in zip(ours[:5], expected[:5], strict=True))
        checkpoint = {"config": config, "model": theirs.state_dict(), "train_state": {}}
        published = matrices_in(gzip.decompress(path.read_bytes()))
        again = matrices_in(exported_by(options.checkout.resolve(), checkpoint))
        equal = sum(again.get(name) == weights for name, weights in published.items())
        print(
            f"{path.name}: the raw outputs for {len(inputs.planes)} positions differ by at most {worst:.1e};", end=" "
        )
        print(f"{equal} of its trunk's {len(published)} weight tensors are exported again byte for byte.")


if __name__ == "__main__":
    main()
