"""What the simulated device cannot show: real kernels, NCCL, and the waits that torch itself counts."""

import math

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import lightning_tasks as lt
from benchmarks.short_runs.commands import QUICK, shortened, workload_of
from benchmarks.short_runs.inputs import WORKLOADS
from benchmarks.short_runs.results import assert_identical, checkpoint_of, metric_lines
from lightning_tasks.memory.cache.store import Store
from lightning_tasks.settings.presets import presets
from tests.processes import Job

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
REPEATABLE = {"device": "cuda", "trainer.deterministic": True, "trainer.log_every_n_steps": 1}


@pytest.mark.parametrize("preset", presets())
def test_each_preset_trains_with_repeatable_kernels(preset):
    mixed = {} if workload_of(preset) == "memory" else {"trainer.precision": "bf16-mixed"}
    run = lt.fit(preset, shortened(preset) | REPEATABLE | mixed).path
    assert "cuda" in checkpoint_of(run)["callbacks"]["ExactResume"]["random"][0]
    losses = [line["train/loss"] for line in metric_lines(run) if "train/loss" in line]
    assert losses and all(map(math.isfinite, losses))


def train_alone_and_under_ddp(preset):
    settings = shortened(preset) | REPEATABLE
    lt.fit(preset, settings, name="alone")
    backends = []
    notes = LambdaCallback(on_train_start=lambda *_: backends.append(torch.distributed.get_backend()))
    lt.fit(preset, settings | {"trainer.strategy": "ddp"}, name="ddp", callbacks=[notes])
    assert backends == ["nccl"]
    assert_identical(*(checkpoint_of(f"runs/{name}")["state_dict"] for name in ("ddp", "alone")))


@pytest.mark.parametrize("workload", WORKLOADS)
def test_one_rank_under_nccl_equals_a_plain_run(workload):
    assert "stream" not in Job(train_alone_and_under_ddp, f"{workload}.yaml").finish()


@pytest.mark.parametrize("workload", ["go", "vision", "lorenz", "handwriting"])
def test_a_step_does_not_wait(workload):
    def refuse_waits(trainer, *_):
        torch.cuda.set_sync_debug_mode("error" if trainer.global_step in (1, 2) else "default")

    settings = {"trainer.max_steps": 4, "trainer.limit_val_batches": 0, "stages": None, "data.batch_size": 2}
    settings |= {"adaptive_weight_decay.refresh_every_n_batches": 50} if workload == "go" else {}
    settings |= {"data.rollout": 3} if workload == "lorenz" else {}
    settings |= {"device": "cuda", "trainer.log_every_n_steps": 9}
    try:
        run = lt.fit(
            f"{workload}.yaml",
            QUICK[workload] | settings,
            callbacks=[LambdaCallback(on_train_batch_start=refuse_waits)],
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert checkpoint_of(run.path)["global_step"] == 4


def operators_of(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = call()
    return result, [event.name for event in profile.events() if event.name.startswith("aten::_scaled_dot_product")]


@pytest.mark.parametrize(("queries", "window"), [(1, None), (5, None), (300, None), (400, None), (300, 50)])
def test_a_cache_attends_in_bfloat16_as_on_the_cpu_and_never_through_cudnn(queries, window):
    torch.manual_seed(0)
    query, keys, values = (torch.randn(2, *shape, 64).bfloat16() for shape in [(6, queries), (2, 400), (2, 400)])
    expected = Store.of(keys.float(), values.float(), 0).attend(query.float(), 400, 0.125, window)
    store = Store.of(keys.cuda(), values.cuda(), 0)
    found, operators = operators_of(lambda: store.attend(query.cuda(), 400, 0.125, window))
    torch.testing.assert_close(found.cpu().float(), expected, atol=2**-6, rtol=2**-6)  # bfloat16 has 8 bits
    assert operators and not any("cudnn" in name for name in operators)
    if window is None and torch.cuda.get_device_capability() >= (8, 0):
        assert operators == ["aten::_scaled_dot_product_flash_attention"]


def test_handwriting_never_attends_through_cudnn():
    settings = QUICK["handwriting"] | {"device": "cuda", "trainer.precision": "bf16-mixed", "trainer.max_steps": 1}
    _, operators = operators_of(lambda: lt.fit("handwriting.yaml", settings | {"model.width": 64}))
    assert operators and not any("cudnn" in name for name in operators)


def test_choosing_the_cpu_beside_a_gpu_brings_no_warning(command):
    assert not command("fit", "--config=lorenz.yaml", "--device=cpu", "--trainer.max_steps=1").err
