"""Launching a traced function's kernels at once, as a CUDA graph of its forward pass and one of its backward pass.

Torch's tracer hands over a function of plain tensors, and traces anew when a Python value that it has read changes. So
a graph can go stale only through a tensor that has moved, which each call looks for. Unlike the graphs of torch's
``reduce-overhead`` mode, these need no generated kernels, and add all of the weights' gradients in one operation.
"""

import gc
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from lightning_tasks.runtime import random_state

T = TypeVar("T")
Traced = Callable[..., Sequence[Any]]
_MOST_RENEWALS = 32  # of all graphs, after which something is taken to move a tensor in every step
_MOST_MEMORY = 0.5  # of the device's. A graph's memory is of no use to anything else, such as validation


class NotCapturable(Exception):
    """The function is called as it is, which gives the same results."""


class Graphs:
    """All CUDA graphs of a run. They are dropped together, since they share their memory."""

    def __init__(self) -> None:
        self.wants_autograd = False  # whether someone must be handed the weights' gradients, as DDP must
        self.problem: str | None = None  # why a function is not replayed
        self._recordings: dict[Hashable, _Recording | None] = {}
        self._in_place: tuple[Sequence[Any], Sequence[Tensor]] = (), ()
        self._pools: dict[int, Any] = {}
        self._stream: torch.cuda.Stream | None = None
        self._waiting = 0  # calls of this batch whose backward pass is still to come
        self._renewals, self._is_stale = 0, False

    def use_in_place(self, arguments: Sequence[Any], changes: Sequence[Tensor]) -> None:
        """Have the next call's graphs use these tensors, and the buffers of its modules, where they lie."""
        self._in_place = [argument for argument in arguments if isinstance(argument, nn.Module)], changes

    def next_batch(self) -> None:
        self._waiting = 0
        if self._is_stale:
            self._renewals += 1
            self.drop()

    def drop(self) -> None:
        self._recordings, self._pools, self._is_stale = {}, {}, False
        gc.collect()  # a graph must not be destroyed while another is being captured

    @contextmanager
    def trying(self) -> Iterator[None]:
        """Within this block, gradients are asked of autograd, and no backward pass is left waiting."""
        before, self.wants_autograd = (self.wants_autograd, self._waiting), True
        try:
            yield
        finally:
            self.wants_autograd, self._waiting = before

    def replaying(self, module: GraphModule, function: Traced) -> Traced:
        """Return a function that replays ``function``, which computes what the traced ``module`` does."""
        values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
        if (places := {is_on_gpu(value) for value in values if isinstance(value, Tensor)}) != {True}:
            self.problem = self.problem or ("it also computes on the CPU" if True in places else None)
            return function
        inputs = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
        sizes = [place for place, value in enumerate(inputs) if not isinstance(value, Tensor)]
        return lambda *inputs: self._call(function, inputs, *(inputs[place] for place in sizes))

    def _call(self, function: Traced, inputs: Sequence[Any], *sizes: int) -> Sequence[Any]:
        # A rollout calls a function again before its backward pass, and each of those calls has memory of its own.
        turn = self._waiting if torch.is_grad_enabled() else -1
        if (key := (function, turn, sizes)) not in self._recordings:
            self._recordings[key] = self._record(function, inputs, turn)
        if (recording := self._recordings[key]) is None:
            return function(*inputs)
        if recording.has_moved(inputs):
            self._is_stale = True
            return function(*inputs)
        self._waiting += turn >= 0
        return recording(inputs, self.wants_autograd)

    def _record(self, function: Traced, inputs: Sequence[Any], turn: int) -> "_Recording | None":
        try:
            if self._renewals >= _MOST_RENEWALS:
                raise NotCapturable("its weights, buffers or gradients keep being replaced")
            modules, changes = self._in_place
            in_place = {id(tensor) for tensor in chain(changes, *(module.buffers() for module in modules))}
            stay = [isinstance(value, nn.Parameter) or id(value) in in_place for value in inputs]
            with self._on_own_stream():
                _warm_up(function, inputs, stay)
                return _Recording(function, inputs, stay, lambda run: self._capture(run, turn))
        except NotCapturable as reason:
            self.problem = self.problem or str(reason)
            return None

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        self._stream = self._stream or torch.cuda.Stream()
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.synchronize()

    def _capture(self, run: Callable[[], T], turn: int) -> tuple[Callable[[], None], T]:
        """Return the replay of ``run``, and the tensors that each replay fills. Nothing is computed yet."""
        graph, pool = torch.cuda.CUDAGraph(), self._pools.setdefault(turn, torch.cuda.graph_pool_handle())
        # The threads that pin batches and write checkpoints go on meanwhile.
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            result = run()
        return graph.replay, result


class _Recording:
    """One call's graphs. Inputs that do not stay where they are get copied in, and all outputs get copied out."""

    def __init__(
        self, function: Traced, inputs: Sequence[Any], stay: Sequence[bool], capture: Callable[..., Any]
    ) -> None:
        tensors = [place for place, value in enumerate(inputs) if isinstance(value, Tensor)]
        self._staying, self._copied = [p for p in tensors if stay[p]], [p for p in tensors if not stay[p]]
        self._addresses = [inputs[place].data_ptr() for place in self._staying]
        # New leaves, as the autograd nodes of the old ones may belong to another stream.
        own = [_leaf(value, is_copy=not stays) for value, stays in zip(inputs, stay, strict=True)]
        self._own, self._slots = own, [_memory_of(own[place]) for place in self._copied]
        with _own_autocast_cache():
            self._forward, outputs = capture(lambda: function(*own))
        self._outputs = [output.detach() if isinstance(output, Tensor) else output for output in outputs]
        self.with_gradient = [place for place, output in enumerate(outputs) if _has_gradient(output)]
        self._directions = [torch.empty_like(self._outputs[place]) for place in self.with_gradient]
        self._gradients: dict[int, Tensor] = {}
        if self.with_gradient:
            ends = [outputs[place] for place in self.with_gradient]
            self._backward, self._gradients = capture(lambda: _gradients(ends, own, self._directions))
        self._weights = [place for place in self._gradients if isinstance(inputs[place], nn.Parameter)]
        self._others = [place for place in self._gradients if not isinstance(inputs[place], nn.Parameter)]
        self._anchor = torch.empty(0, requires_grad=True)  # so that autograd comes back even with no other input

    def has_moved(self, inputs: Sequence[Any]) -> bool:
        return [inputs[place].data_ptr() for place in self._staying] != self._addresses

    def __call__(self, inputs: Sequence[Any], wants_autograd: bool) -> Sequence[Any]:
        if self._copied:
            torch._foreach_copy_(self._slots, [_memory_of(inputs[place]) for place in self._copied])
        if not self.with_gradient:
            return self.forward()
        handed = self._others + self._weights if wants_autograd else self._others
        weights = [] if wants_autograd else [inputs[place] for place in self._weights]
        outputs: Sequence[Any] = _Replay.apply(self, handed, weights, self._anchor, *(inputs[p] for p in handed))
        return outputs

    def forward(self) -> tuple[Any, ...]:
        self._forward()
        return tuple(output.clone() if isinstance(output, Tensor) else output for output in self._outputs)

    def backward(self, directions: Sequence[Tensor | None], handed: list[int], weights: list[Tensor]) -> list[Tensor]:
        """Add the gradients of ``weights`` to them, and return those of the inputs at the places ``handed``."""
        for slot, place in zip(self._directions, self.with_gradient, strict=True):
            slot.zero_() if (direction := directions[place]) is None else slot.copy_(direction)
        self._backward()
        if weights:
            sums = [_gradient_of(weight) for weight in weights]
            torch._foreach_add_(sums, [self._gradients[place] for place in self._weights])
        return list(torch._foreach_mul([self._gradients[place] for place in handed], 1)) if handed else []


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, recording: _Recording, handed: list[int], weights: list[Tensor], *_: Tensor) -> Any:
        context.call, outputs = (recording, handed, weights), recording.forward()
        constants = (output for place, output in enumerate(outputs) if place not in recording.with_gradient)
        context.mark_non_differentiable(*(output for output in constants if isinstance(output, Tensor)))
        context.set_materialize_grads(False)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(context: Any, *directions: Tensor | None) -> Any:
        if context.call is None:
            raise RuntimeError("A CUDA graph has one backward pass for each forward pass. Set compile to false.")
        (recording, handed, weights), context.call = context.call, None
        return None, None, None, None, *recording.backward(directions, handed, weights)


def is_on_gpu(tensor: Tensor) -> bool:
    return tensor.device.type == "cuda"


def _warm_up(function: Traced, inputs: Sequence[Any], stay: Sequence[bool]) -> None:
    """Have the libraries plan their kernels, on copies of the inputs, and raise if a graph could not stand in."""
    device = next(value.device for value in inputs if isinstance(value, Tensor))
    random = random_state.capture(device)
    try:
        for may_wait in (True, False):
            copies = [_leaf(value, is_copy=True) for value in inputs]
            with _refusing_waits(not may_wait), _own_autocast_cache():
                ends = [output for output in function(*copies) if _has_gradient(output)]
                if _is_crowded(device):
                    raise NotCapturable("it would hold over half of the device's memory")
                _gradients(ends, copies, [torch.ones_like(end) for end in ends])
    except RuntimeError as error:
        raise NotCapturable(f"it cannot be captured ({str(error).strip().partition(chr(10))[0][:200]})") from error
    finally:
        random_state.restore(random, device)
    for value, copy, stays in zip(inputs, copies, stay, strict=True):
        if isinstance(value, Tensor) and not stays and not torch.allclose(value, copy, 0, 0, equal_nan=True):
            raise NotCapturable("it changes a tensor that is neither a weight nor a buffer")


@contextmanager
def _refusing_waits(is_refused: bool) -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error" if is_refused else before)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _is_crowded(device: torch.device) -> bool:
    """Whether the tensors that exist and the memory of the graphs so far take too much of the device."""
    of_graphs = (segment for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"]))
    idle = sum(segment["total_size"] - segment["allocated_size"] for segment in of_graphs)
    total = torch.cuda.get_device_properties(device).total_memory
    return bool(torch.cuda.memory_allocated(device) + idle > _MOST_MEMORY * total)


@contextmanager
def _own_autocast_cache() -> Iterator[None]:
    """Keep a graph from reading weights that autocast has converted outside it, and the other way round."""
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()


def _gradients(ends: list[Tensor], inputs: Sequence[Any], directions: list[Tensor]) -> dict[int, Tensor]:
    """Return the inputs' gradients by place, each laid out as its input, so that all can be added in one kernel."""
    places = [place for place, value in enumerate(inputs) if _has_gradient(value)]
    if not ends:
        return {}
    with torch.autocast(ends[0].device.type, enabled=False):
        found = torch.autograd.grad(ends, [inputs[place] for place in places], directions, allow_unused=True)
    pairs: Iterable[tuple[int, Tensor]] = ((p, grad) for p, grad in zip(places, found, strict=True) if grad is not None)
    return {
        p: grad if grad.stride() == inputs[p].stride() else torch.empty_like(inputs[p]).copy_(grad) for p, grad in pairs
    }


def _gradient_of(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


def _has_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _memory_of(tensor: Tensor) -> Tensor:
    """Return all that lies between a tensor's first and last element, so that a copy can have the same strides."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((span if tensor.numel() else 0,), (1,))


def _leaf(value: Any, is_copy: bool) -> Any:
    if not isinstance(value, Tensor):
        return value
    leaf = _memory_of(value).clone().as_strided(value.shape, value.stride()) if is_copy else value
    return leaf.detach().requires_grad_(value.requires_grad)
