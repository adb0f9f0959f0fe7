"""The speed of ``fit``, and of a plain eager loop over the same network, loss and optimiser."""

import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from torch import Tensor

import lightning_tasks as lt
from benchmarks.gpu_check.checks import step_of
from benchmarks.gpu_check.jobs import Case, Measured, Skipped, alone
from benchmarks.gpu_check.works import DEFAULTS, FASHION, FASTEST_KERNELS, MEMORY_TOKENS, VARIANTS, Work
from benchmarks.short_runs.commands import shortened
from lightning_tasks.datamodules.go import rows
from lightning_tasks.go.recipe import gradient_cap
from lightning_tasks.handwriting.losses import mean_loss
from lightning_tasks.lorenz.network import lead_errors
from lightning_tasks.runtime.counters import Counters

_DTYPES = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}
_PLAIN_BATCHES = 8
_PLAIN_SHARE = 4  # it is timed for that many times fewer steps, as they are slower and all alike


class _Done(Exception):
    """Ends a run without its closing validation, checkpoint and figures."""


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _describe(speed: float, batch_size: int, trainer: Trainer, task: LightningModule) -> str:
    dtype = str(task.evaluator.dtype).removeprefix("torch.") if hasattr(task, "evaluator") else trainer.precision
    peak = f", {torch.cuda.max_memory_allocated(task.device) / 1e9:.1f} GB" if task.device.type == "cuda" else ""
    return f"{speed:,.0f}/s; batch {batch_size}, {dtype}{peak}"


class _Clock(Callback):
    """Times the steps after the warm-up, and waits for the device only at their two ends."""

    def __init__(self, work: Work, case: Case, pausing: ExitStack) -> None:
        (self.warmup, steps), self.case, self.pausing = work.steps_on(case), case, pausing
        self.end, self.batch_size = self.warmup + steps, 0

    def on_train_batch_end(self, trainer: Trainer, task: LightningModule, *_: Any) -> None:
        counters = Counters.of(trainer)
        samples, self.batch_size = counters.samples, max(self.batch_size, counters.step_samples)
        if trainer.global_step == 1:  # which has compiled
            self.pausing.enter_context(alone(self.case))
        if trainer.global_step == self.warmup:
            self.samples, self.started = samples, _now(task.device)
        elif trainer.global_step == self.end:
            self.speed = (samples - self.samples) / (_now(task.device) - self.started)
            self.text = _describe(self.speed, self.batch_size, trainer, task)
            raise _Done


def _settings_of(variant: str, case: Case) -> dict[str, Any]:
    if variant != DEFAULTS and not case.is_cuda:
        raise Skipped("it needs CUDA")
    return VARIANTS[variant]


def ours(work: Work, variant: str, case: Case) -> Measured:
    """Time a real ``fit``, with its loader, callbacks and logging."""
    settings = _settings_of(variant, case)
    with suppress(_Done), ExitStack() as pausing:
        clock = _Clock(work, case, pausing)
        lt.fit(work.preset, work.prepare(case) | settings, name="timed", callbacks=[clock])
    step = "eager" if work.workload == "memory" else step_of("runs/timed")
    return Measured(f"{clock.text}; {step}", {"speed": clock.speed, "step": step})


def _whole_run(settings: dict[str, Any], name: str) -> float:
    times: list[float] = []

    def read_clock(trainer: Trainer, task: LightningModule) -> None:
        times.append(_now(task.device))

    clock = LambdaCallback(on_fit_start=read_clock, on_train_end=read_clock)
    lt.fit(FASHION.preset, settings, name=name, callbacks=[clock])
    return times[1] - times[0]


def fashion_mnist(folder: Path, variant: str, case: Case) -> Measured:
    """Train the whole preset twice. The first run has a process of its own, and leaves only the compiler's cache."""
    settings = _settings_of(variant, case) | {"device": case.device}
    if case.is_full_size and case.device == "cpu":
        raise Skipped("it would take half an hour on a CPU")
    if case.is_full_size and not folder.is_dir():
        raise Skipped("install Debian's dataset-fashion-mnist, or give a folder of its files as FASHION_MNIST=DIR")
    settings |= {"data.path": folder} if case.is_full_size else shortened(FASHION.preset)
    with ProcessPoolExecutor(1) as process:
        first = process.submit(_whole_run, settings, "first").result()
    with alone(case):
        seconds, step = _whole_run(settings, "timed"), step_of("runs/timed")
    top1 = lt.test("runs/timed", {"device": case.device})["test/top1"]
    text = f"{seconds:.1f} s to a test top-1 of {top1:.4f}, after a first run of {first:.1f} s; {step}"
    return Measured(text, {"seconds": seconds, "top1": top1, "step": step})


def _loss(workload: str, task: Any, batch: Any) -> Tensor:
    if workload == "go":
        inputs, targets = rows.unpack_inputs(batch), rows.unpack_targets(batch, task.network.arch.has_q_values)
        heads = task(*inputs)
        with torch.autocast(task.device.type, enabled=False):
            return task.loss(heads, inputs, targets, task.seki.update(inputs, targets))[0]
    if workload == "vision":
        return task.criterion(task(batch[0]).float(), batch[1])
    if workload == "lorenz":
        return lead_errors(task.network, task.scaling(batch)).sum()
    return mean_loss(task(*batch[:2]), batch[2], task.config.loss_on_padding)


def _training_step(workload: str, trainer: Trainer, task: Any) -> Callable[[Any], object]:
    optimizer, dtype = task.create_optimizer(), _DTYPES.get(trainer.precision)
    scaler = torch.GradScaler(task.device.type, enabled=dtype == torch.float16)
    batch_size = Counters.of(trainer).step_samples

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        with torch.autocast(task.device.type, dtype, enabled=dtype is not None):
            loss = _loss(workload, task, batch)
        scaler.scale(loss).backward()
        if workload == "go":  # the only recipe here that clips
            scaler.unscale_(optimizer)
            cap = gradient_cap(task.network.arch, 1, batch_size, task.config)
            torch.nn.utils.clip_grad_norm_(task.network.parameters(), cap)
        scaler.step(optimizer)
        scaler.update()

    return step


def _reading_step(case: Case, trainer: Trainer, task: Any) -> Callable[[Any], object]:
    """The language model's forward pass over as many tokens as evolution reads, with nothing pruned or generated."""
    model = task.language_model.model(task.device, task.evaluator.dtype)
    model.set_attn_implementation("sdpa")
    shape = Counters.of(trainer).step_samples, MEMORY_TOKENS if case.is_full_size else 8
    tokens = torch.randint(model.config.vocab_size, shape, device=task.device)
    return torch.no_grad()(lambda _: model(tokens, logits_to_keep=1))


class _PlainLoop(Callback):
    """Keeps a run's first batches on the device, and then trains its network on them without Lightning."""

    def __init__(self, work: Work, case: Case) -> None:
        self.case, (self.warmup, self.steps) = case, work.steps_on(case)
        self.batches: list[tuple[Any, int]] = []

    def on_train_batch_end(self, trainer: Trainer, task: LightningModule, _: Any, batch: Any, __: int) -> None:
        self.batches.append((batch, Counters.of(trainer).step_samples))
        if len(self.batches) < min(self.warmup, _PLAIN_BATCHES):
            return
        if self.case.workload == "memory":
            step = _reading_step(self.case, trainer, task)
        else:
            step = _training_step(self.case.workload, trainer, task)

        def speed_of(count: int) -> float:
            samples, started = 0, _now(task.device)
            for kept, size in islice(cycle(self.batches), count):
                step(kept)
                samples += size
            return samples / (_now(task.device) - started)

        speed_of(len(self.batches))  # in which cuDNN tries its kernels
        with alone(self.case):
            speed_of(1)
            speed = speed_of(-(-self.steps // _PLAIN_SHARE))
        self.measured = Measured(_describe(speed, self.batches[0][1], trainer, task), {"speed": speed})
        raise _Done


def plain_loop(work: Work, case: Case) -> Measured:
    """Time an eager loop with the fastest kernels, which loads nothing and logs nothing."""
    loop, eager = _PlainLoop(work, case), {} if work.workload == "memory" else {"model.compile": False}
    with suppress(_Done):
        lt.fit(work.preset, work.prepare(case) | eager | VARIANTS[FASTEST_KERNELS], callbacks=[loop])
    return loop.measured
