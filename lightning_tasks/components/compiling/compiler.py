"""Running the functions of a training step through ``torch.compile``, where that pays and gives the eager results."""

import logging
import math
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.fx import GraphModule

from lightning_tasks.components.compiling.buffers import save_reads_of_updated_inputs
from lightning_tasks.components.compiling.check import disagreement
from lightning_tasks.components.compiling.replay import Graphs, Traced
from lightning_tasks.core.config import Compile
from lightning_tasks.core.console import echo, warn
from lightning_tasks.runtime import internals, ranks
from lightning_tasks.runtime.safe_checkpoint import SafeCheckpoint
from lightning_tasks.runtime.singleton import SingletonCallback, callbacks_of

T = TypeVar("T")
_MOST_SHAPES = 16  # of one function's inputs in a run; further ones are left to the eager function
_REPLAYING = ("graphs", "replay")
_OPTIONS: dict[str, Any] = {
    "fallback_random": True,  # dropout then draws what it would in the eager step, so the two can be compared
    "comprehensive_padding": False,  # with it, torch 2.11 gives the Lorenz U-Net wrong gradients on a GPU
    "size_asserts": False,
    "cpp.use_decompose_tanh": True,  # by the exponential, which is several times as fast
    "cpp.vec_isa_ok": True,  # trying out each instruction set takes seconds, and the check would notice a failure
}


class Compiler(SingletonCallback):
    """Chooses how a run's step is run, keeps that choice in its checkpoints, and makes the calls.

    A traced step is compiled into new kernels, or replayed as CUDA graphs, or both.

    No module is wrapped, so state dicts keep their keys, and validation stays eager. Each shape has a graph of its own,
    and the choice never depends on a clock, so that a resumed run computes exactly what an unbroken one does.
    """

    position = 5
    is_in_step_with_ranks = True  # whether all ranks meet a new shape in the same call
    owns_backward = True  # whether the only use of the step's gradients is to be added to the weights'

    def __init__(self, asked: Compile = False) -> None:
        self.asked = asked
        self.repaying_batches = math.inf  # from this many on, auto compiles
        self.is_on = self.uses_graphs = False
        self.is_busy = False  # whether a function of the step is running or being checked
        self.mode: Compile = False  # what was asked for when the choice was made
        self._first_step: int | None = None  # from which the step is compiled
        self._reason = ""
        self._too_short: list[float] | None = None  # the run's limits, if they are why it is eager
        self._shapes: dict[str, list[str]] = {}  # that each function has been compiled for
        self._has_state = self._has_chosen = self._has_named_problem = False
        self._trainer: Trainer | None = None
        self._undo = ExitStack()
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._checked: set[Hashable] = set()
        self._modes: list[bool] = []
        self._graphs = Graphs()
        self._numbers: dict[str, tuple[Sequence[float], Tensor]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_undo": ExitStack(), "_compiled": {}, "_numbers": {}, "_graphs": Graphs()}

    def attached(self, trainer: Trainer) -> AbstractContextManager[None]:
        """Return a block during which the parts of the step that do not ask by themselves come to ``call``."""
        raise NotImplementedError

    def call(
        self,
        function: Callable[..., T],
        *arguments: Any,
        changes: Sequence[Tensor] = (),
        lengths: Mapping[int, int] | None = None,
    ) -> T:
        """Call a function of the step, compiled if this run is.

        Args:
            function: A plain function, in which no Python number changes during a run.
            arguments: Its arguments, with the modules that it uses among them.
            changes: The tensors besides the modules' buffers that it changes in place.
            lengths: For each argument whose second dimension varies, by its position, the most that it can be.
        """
        if not self.is_on:
            return function(*arguments)
        self.is_busy = True
        try:
            if not self.admits(function, *arguments, changes=changes, lengths=lengths):
                return function(*arguments)
            self._graphs.use_in_place(arguments, changes)
            result: T = self._compiled[function](*arguments)
        finally:
            self.is_busy = False
        return result

    def admits(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        changes: Sequence[Tensor] = (),
        lengths: Mapping[int, int] | None = None,
    ) -> bool:
        """Return whether ``call`` would run these compiled. The first time, this compiles and checks the function."""
        if not self.is_on:
            return False
        for position, longest in (lengths or {}).items():
            # The kernels are laid out for this size, and not for the first one that this process happens to meet.
            torch._dynamo.mark_dynamic(arguments[position], 1, hint_override=longest)
        shapes = tuple(_shape_of(value, number in (lengths or ())) for number, value in enumerate(arguments))
        key = function, shapes, *(id(argument) for argument in arguments if isinstance(argument, nn.Module))
        if key not in self._checked and self._compile(function, shapes, arguments, changes):
            self._checked.add(key)
        return key in self._checked

    def numbers(self, name: str, values: Sequence[float], like: Tensor) -> Tensor:
        """Return a schedule's present values in a tensor beside ``like``, which keeps its address during a run."""
        dtype = torch.promote_types(like.dtype, torch.float32)
        held, tensor = self._numbers.get(name, ((), None))
        if tensor is None or len(held) != len(values) or (tensor.dtype, tensor.device) != (dtype, like.device):
            held, tensor = (), torch.empty(len(values), dtype=dtype, device=like.device)
        if held != values:
            tensor.copy_(torch.tensor(values, dtype=dtype, device="cpu"), non_blocking=like.is_cuda)
            self._numbers[name] = values, tensor
        return tensor

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._has_state = self._has_state and trainer.global_step > 0

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if not self._has_chosen:
            self._trainer, self._has_chosen = trainer, True
            self._choose(trainer, batch_idx)
        if not self.is_on and self._first_step is not None and trainer.global_step >= self._first_step:
            self._start(trainer)
        if self.is_on and (batch_idx == 0 or not self._modes):
            self._follow_modes(pl_module)
        if self.uses_graphs:
            self._graphs.next_batch()
            if self._graphs.problem and not self._has_named_problem:
                self._has_named_problem = True
                echo(f"A part of the step is not replayed as a CUDA graph, as {self._graphs.problem}.")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stop()
        self._trainer, self._has_chosen = None, False

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def state_dict(self) -> dict[str, Any]:
        if not self._has_state:
            return {}
        choice = {"mode": self.mode, "first_step": self._first_step, "too_short": self._too_short}
        return {"ranks": ranks.gather(choice | {"reason": self._reason, "shapes": self._shapes})}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict["ranks"][ranks.rank_and_world_size()[0] % len(state_dict["ranks"])]
        self.mode, self._first_step, self._too_short = saved["mode"], saved["first_step"], saved["too_short"]
        self._reason, self._shapes, self._has_state = saved["reason"], saved["shapes"], True

    def _choose(self, trainer: Trainer, batch_index: int) -> None:
        """Decide from which step on the run is compiled, unless a checkpoint has, and say so."""
        asked, limits = self.asked, _limits(trainer)
        is_extended = self._too_short is not None and any(map(float.__gt__, limits, self._too_short))
        if not self._has_state:
            self._shapes = {}
        if asked is False and self._has_state and self._first_step is not None:
            warn("compile is now false, but the run was compiled, so it will differ from an unbroken one by rounding.")
        if asked != "auto":
            if not self._has_state or asked != self.mode:  # a run that has had to give up stays eager
                self.mode, self._first_step, self._too_short = asked, 0 if asked else None, None
                self._reason = "that was asked for"
        elif not self._has_state and trainer.global_step:
            self.mode, self._first_step, self._reason = False, None, "the run began so"
        elif not self._has_state or is_extended:
            self._weigh(trainer, _batches_left(trainer, batch_index), self.repaying_batches)
        self._has_state = asked is not False
        if self._has_state and not internals.is_fast_dev_run(trainer):
            self._say(trainer)

    def _weigh(self, trainer: Trainer, left: float, needed: float) -> None:
        """Compile at once if the batches that are left repay it. A run without an end first proves to be that long."""
        self.mode, self._first_step, self._too_short = "auto", trainer.global_step, None
        if math.isinf(needed):
            self._first_step, self._reason = None, "compiling is not known to speed this network up on this device"
        elif math.isinf(left):
            self._first_step = max(math.ceil(needed / trainer.accumulate_grad_batches), trainer.global_step)
            self._reason = "the run has no end"
        elif left >= needed:
            self._reason = f"its {left:,.0f} batches repay that"
        else:
            self._first_step, self._too_short = None, _limits(trainer)
            self._reason = f"compiling would repay only {needed:,.0f} batches or more"

    def _say(self, trainer: Trainer) -> None:
        choice = "eager" if self._first_step is None else "traced" if self.mode == "replay" else "compiled"
        if self._first_step is not None and self._first_step > trainer.global_step:
            choice += f" from step {self._first_step:,} on"
        if self._first_step is not None and self.mode in _REPLAYING and trainer.strategy.root_device.type == "cuda":
            choice += " and replayed as CUDA graphs"
        echo(f"Step:   {choice}, as {self._reason}")

    def _start(self, trainer: Trainer) -> None:
        self.is_on, self.uses_graphs = True, self.mode in _REPLAYING
        self._undo.enter_context(_compiler_settings(trainer.strategy.root_device))
        self._undo.enter_context(self.attached(trainer))

    def _stop(self) -> None:
        self._undo.close()
        if self.uses_graphs:
            self._graphs.drop()
        self.is_on = self.uses_graphs = False
        self._compiled, self._checked, self._modes, self._numbers, self._graphs = {}, set(), [], {}, Graphs()

    def _follow_modes(self, module: nn.Module) -> None:
        """Have the functions checked again once layers have been frozen or switched, which makes them other graphs."""
        modes = [weight.requires_grad for weight in module.parameters()]
        modes += [layer.training for layer in module.modules()]
        # DDP and the weights' hooks wait for autograd to hand them each gradient.
        is_watched = any(map(internals.has_gradient_hooks, module.parameters())) or torch.distributed.is_initialized()
        self._graphs.wants_autograd = is_watched or not self.owns_backward
        if modes != self._modes:
            self._modes, self._checked = modes, set()
            if self.uses_graphs:
                self._graphs.drop()
                module.zero_grad()  # or the optimiser would go on decaying what has been frozen

    def _compile(
        self, function: Callable[..., Any], shapes: Hashable, arguments: Sequence[Any], changes: Sequence[Tensor]
    ) -> bool:
        """Compile a function for these shapes and check it, or return False to have it called eagerly."""
        assert self._trainer is not None
        known = self._shapes.setdefault(function.__qualname__, [])
        if str(shapes) not in known:
            if len(known) >= _MOST_SHAPES or (known and self._trainer.is_last_batch and not changes):
                return False  # an epoch's last batch is often a short one
            known.append(str(shapes))
        if function not in self._compiled:
            self._compiled[function] = torch.compile(function, dynamic=False, backend=self._backend)
        self._graphs.use_in_place(arguments, changes)
        with self._graphs.trying():
            problem = disagreement(function, self._compiled[function], arguments, changes)
        if self.is_in_step_with_ranks:
            problem = next(filter(None, ranks.gather(problem)), None)
        if problem:
            self._give_up(self._trainer, problem)
        return not problem

    def _backend(self, module: GraphModule, examples: list[Any]) -> Traced:
        function = module.forward if self.mode == "replay" else torch._inductor.compile(module, examples, _OPTIONS)
        return self._graphs.replaying(module, function) if self.uses_graphs else function

    def _give_up(self, trainer: Trainer, reason: str) -> None:
        self._stop()
        # The signal that stops a job also kills its C++ compiler, and the next job should try again.
        if not any(checkpoint.stop_requests.reason for checkpoint in callbacks_of(trainer, SafeCheckpoint)):
            self._first_step, self._reason = None, reason
            warn(f"the step stays eager, as {reason}. With compile set to false it is not tried.", on_any_rank=True)


def _shape_of(value: Any, has_free_length: bool) -> Hashable:
    if isinstance(value, Tensor):
        return (len(value), *value.shape[2:]) if has_free_length else tuple(value.shape)
    if isinstance(value, tuple):
        return tuple(_shape_of(part, False) for part in value)
    if isinstance(value, dict):
        return _shape_of(tuple(value.values()), False)
    return len(value) if isinstance(value, list) else type(value).__name__


def _limits(trainer: Trainer) -> list[float]:
    return [math.inf if limit in (None, -1) else float(limit or 0) for limit in (trainer.max_steps, trainer.max_epochs)]


def _batches_left(trainer: Trainer, batch_index: int) -> float:
    steps, epochs = _limits(trainer)
    by_epochs = (epochs - trainer.current_epoch) * trainer.num_training_batches - batch_index
    return min((steps - trainer.global_step) * trainer.accumulate_grad_batches, by_epochs)


@contextmanager
def _compiler_settings(device: torch.device) -> Iterator[None]:
    """Set what holds for the whole process while a run is compiled, and then put it back."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    with ExitStack() as undo:
        undo.callback(torch.compiler.reset)  # or the graphs of a notebook's earlier runs would count against the limit
        undo.enter_context(torch._dynamo.config.patch(recompile_limit=4 * _MOST_SHAPES))
        undo.enter_context(torch._functorch.config.patch(joint_custom_pass=save_reads_of_updated_inputs))
        # Torch's cache does not know of that pass, and would offer graphs that were compiled without it.
        tag = save_reads_of_updated_inputs.__name__
        undo.enter_context(torch.compiler.config.patch(cache_key_tag=tag))  # type: ignore[attr-defined]
        # It warns that a machine without CUDA has none.
        extensions = logging.getLogger("torch.utils.cpp_extension")
        undo.callback(extensions.setLevel, extensions.level)
        extensions.setLevel(logging.ERROR)
        # Torch's own place is the temporary folder, which a reboot empties and which other users can write to.
        if (before := cache_dir()) == default_cache_dir():
            undo.callback(os.environ.update, TORCHINDUCTOR_CACHE_DIR=before)
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(torch.hub.get_dir()).with_name("inductor"))
        # Compiled loops on several threads would add into a tensor in any order.
        if device.type == "cpu" and not torch.are_deterministic_algorithms_enabled():
            undo.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True, warn_only=True)
        filling = torch.utils.deterministic
        undo.callback(setattr, filling, "fill_uninitialized_memory", filling.fill_uninitialized_memory)  # type: ignore[attr-defined]
        filling.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        yield
