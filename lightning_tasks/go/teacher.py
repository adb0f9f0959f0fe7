"""A frozen network whose outputs another one learns from."""

import hashlib
import json
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from lightning_tasks.components.state_dicts import first_non_finite
from lightning_tasks.core.errors import InputError
from lightning_tasks.datamodules.go import arrays as npz
from lightning_tasks.datamodules.go.arrays import Arrays
from lightning_tasks.datamodules.go.rows import Inputs, Lesson, unpack_inputs
from lightning_tasks.datamodules.go.teaching import joined
from lightning_tasks.go.layers.heads import log_errors
from lightning_tasks.go.network import GoNetwork
from lightning_tasks.go.original import SavedNetwork, read_saved_network

_LESSON_VERSION = 1  # raise it when the same network would give other arrays, so that they are computed anew
_POINTS_IN_A_BATCH = {"cpu": 2**13, "other": 2**16}
_LARGEST_HALF = torch.finfo(torch.float16).max


class Teacher:
    """Computes lessons in float32, and rounds them to float16. It is no module, so it is neither trained nor saved.

    Args:
        source: A network, or its file. That is read only once it is needed, so a student loads without it.
        only_played: Give only the outputs that the engine reads, even if the network has the others.
    """

    def __init__(self, source: Path | SavedNetwork, only_played: bool = False) -> None:
        self._source, self._only_played = source, only_played
        self.device = torch.device("cpu")

    @cached_property
    def saved(self) -> SavedNetwork:
        return read_saved_network(self._source) if isinstance(self._source, Path) else self._source

    @cached_property
    def key(self) -> str:
        """A hash of all that its outputs depend on."""
        described = json.dumps([_LESSON_VERSION, self._has_all_heads, self.saved.config], sort_keys=True)
        digest = hashlib.sha256(described.encode())
        for weight in self._network.state_dict().values():
            digest.update(weight.cpu().numpy().tobytes())
        return digest.hexdigest()[:16]

    @property
    def input_arrays(self) -> tuple[str, ...]:
        """The names of the arrays that it reads."""
        return npz.INPUT_ARRAYS if self._network.metadata_encoder is None else (*npz.INPUT_ARRAYS, npz.METADATA)

    def outputs_for(self, inputs: Arrays) -> Arrays:
        """Return the lessons for packed rows, as they are stored."""
        points = _POINTS_IN_A_BATCH["cpu" if self.device.type == "cpu" else "other"]
        size, parts = max(points // (8 * inputs[npz.PLANES].shape[2]), 1), []
        for start in range(0, len(inputs[npz.PLANES]), size):
            batch = {
                name: torch.from_numpy(rows[start : start + size]).to(self.device) for name, rows in inputs.items()
            }
            lesson = self.lesson(unpack_inputs(batch))
            parts.append(
                {name: part.half().cpu().numpy() for name, part in zip(npz.TEACHER_ARRAYS, lesson, strict=True)}
            )
        return joined(parts)

    @torch.no_grad()
    def lesson(self, inputs: Inputs) -> Lesson:
        """Return the outputs of the main heads, on the device of the inputs."""
        network, device = self._network, inputs.planes.device
        if network.linear_global.weight.device != device:
            with torch.inference_mode(False):
                network.to(device)
        with torch.autocast(device.type, enabled=False):
            main = network(*(None if part is None else part.float() for part in inputs))[0]
        policy = main.policy
        if policy.shape[1] == 4:  # it has no optimistic policies
            policy = torch.cat([policy, policy[:, :1], policy[:, :1]], dim=1)
        values = [main.value, main.misc, log_errors(main, network.arch.version), main.moremisc[:, 2:]]
        parts: tuple[list[Tensor], ...] = ([policy[:, :1], policy[:, 5:]], values, [main.ownership])
        if self._has_all_heads:
            parts = ([policy], [*values, main.scorebelief], [main.ownership, main.scoring, main.futurepos, main.seki])
        return Lesson(*(torch.cat(part, dim=1).clamp(-_LARGEST_HALF, _LARGEST_HALF) for part in parts))

    @property
    def _has_all_heads(self) -> bool:
        return not (self._only_played or self.saved.began_as_engine_file)

    @cached_property
    def _network(self) -> GoNetwork:
        if bad := first_non_finite(self.saved.weights):
            raise InputError(f"{self.saved.path}: {bad} is not finite, so that run diverged. Give another teacher.")
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.device("cpu"):
            network = self.saved.fresh_network().float()
            self.saved.load_into(network)
        return network.eval().requires_grad_(False)
