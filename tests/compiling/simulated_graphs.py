"""CUDA graphs on a CPU: a capture notes each operation with its tensors and numbers, and a replay repeats those."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_tasks.components.compiling import replay


class Capture(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.before, self.replays = [], {}, 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        for tensor in tensors_in((arguments, keywords)):
            if (address := tensor.untyped_storage().data_ptr()) not in self.before:
                self.before[address] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        result = operation(*arguments, **keywords or {})
        if not operation.is_view:
            self.operations.append((operation, arguments, keywords or {}, result))
        return result

    def undo(self):
        """A real capture computes nothing."""
        for storage, content in self.before.values():
            storage.copy_(content)

    def replay(self):
        self.replays += 1
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operation, arguments, keywords, result in self.operations:
                for old, new in zip(tensors_in(result), tensors_in(operation(*arguments, **keywords)), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)


def tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def simulate_graphs(patch):
    """Return the list that each capture will be added to."""
    captures = []

    def capture(self, run, turn):
        with torch.random.fork_rng([]), Capture() as captured:
            result = run()
        captured.undo()
        captures.append(captured)
        return captured.replay, result

    patch(replay.Graphs, "_capture", capture)
    patch(replay.Graphs, "_on_own_stream", nullcontext)
    patch(replay, "is_on_gpu", lambda _: True)
    patch(replay, "_is_crowded", lambda _: False)
    patch(replay, "_refusing_waits", nullcontext)
    return captures
