"""Which device a command takes, and the line that says so."""

import os
import socket

import pytest
import torch

import lightning_tasks as lt
from benchmarks.short_runs.commands import QUICK
from benchmarks.short_runs.inputs import WORKLOADS
from lightning_tasks.components.devices import chosen_device
from lightning_tasks.runtime import ranks
from lightning_tasks.settings.options import ConfigSources
from lightning_tasks.settings.settings import Settings
from tests.processes import start_command
from tests.support import as_options


@pytest.mark.parametrize(
    ("best", "asked", "would_gain", "needs_float64", "line"),
    [
        (None, "auto", True, False, "CPU"),
        ("cuda", "auto", True, True, "H100"),
        ("cuda", "cpu", True, False, "CPU"),
        ("cuda", "auto", False, False, "CPU, as this job is too small to gain from a GPU"),
        ("mps", "auto", True, False, "MPS"),
        ("mps", "auto", True, True, "CPU, as this job needs float64, which MPS lacks"),
    ],
)
def test_the_default_is_the_best_that_helps(best, asked, would_gain, needs_float64, line, monkeypatch, capsys):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: best and torch.device(best))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "H100")
    assert chosen_device(asked, would_gain, needs_float64).type == ("cpu" if line.startswith("CPU") else best)
    assert capsys.readouterr().out == f"Device: {line}\n"


def trainer_settings(preset, *typed):
    return Settings(ConfigSources.of([preset], typed).options).sections["trainer"].values


@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_demo_takes_one_device(workload):
    assert int(trainer_settings(f"{workload}.yaml")["devices"]) == 1


def test_device_stands_for_the_trainers_two_settings():
    values = trainer_settings("go.yaml", ("device", "CUDA:1"))
    assert (values["accelerator"], values["devices"]) == ("cuda", [1])
    with pytest.raises(lt.InputError, match="give cpu, cuda, cuda:N, mps or auto"):
        trainer_settings("go.yaml", ("device", "0,1"))


@pytest.mark.parametrize("device", ["cuda:99", "gpu0", "tpu"])
@pytest.mark.parametrize("words", ["fit --config=lorenz.yaml", "lorenz assimilate --physical"])
def test_a_device_that_is_not_there_is_one_line(words, device, command):
    assert "device" in command(*words.split(), f"--device={device}", expect=2).err


@pytest.mark.slow
def test_the_first_lines_give_the_count_the_precision_and_the_total_batch():
    more = {"trainer.max_steps": 1, "trainer.accumulate_grad_batches": 2, "trainer.precision": "bf16-mixed"}
    printed = start_command("fit", "--config=go.yaml", *as_options(QUICK["go"] | more), ranks=2).finish()
    assert printed.count("Device: 2 x CPU, precision bf16-mixed, total batch 32 (8 x 2 devices x 2 accumulated)") == 1


@pytest.mark.parametrize(
    ("nccl", "own", "gloo"),
    [
        ("ib", None, "ib0"),
        ("=eth1", None, "eth1"),
        ("^lo,eth", None, "ib0"),
        ("eth", None, None),
        ("=eth", None, None),
        ("", None, None),
        ("ib", "eth0", "eth0"),
    ],
)
def test_gloo_follows_nccls_interface_and_a_failure_names_the_variable(nccl, own, gloo, monkeypatch):
    def new_group(backend):
        raise RuntimeError("Connection refused")

    monkeypatch.setattr(socket, "if_nameindex", lambda: list(enumerate(["lo", "eth0", "eth1", "ib0"])))
    monkeypatch.setattr(ranks.dist, "get_backend", lambda: "nccl")
    monkeypatch.setattr(ranks.dist, "new_group", new_group)
    monkeypatch.setattr(ranks, "_cpu_groups", {})
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    os.environ.update({"NCCL_SOCKET_IFNAME": nccl} | ({"GLOO_SOCKET_IFNAME": own} if own else {}))
    with pytest.raises(lt.RunFailed, match=r"Connection refused.*Set GLOO_SOCKET_IFNAME"):
        ranks._cpu_group()
    assert os.environ.get("GLOO_SOCKET_IFNAME") == gloo
