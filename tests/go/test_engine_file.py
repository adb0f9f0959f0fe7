import gzip
import hashlib
import json
from pathlib import Path

import pytest
import torch

import lightning_tasks as lt
from benchmarks.short_runs.inputs import TINY_TRANSFORMER
from lightning_tasks.go.kinds import config_for_kind
from lightning_tasks.go.network import GoNetwork
from tests.go.support import EXPORT, assert_engine_agrees, assert_plays_alike, position_inputs, raw_evaluations

CASES = json.loads((EXPORT / "cases.json").read_text())
TRAINED = EXPORT / "trained-b2c16-swa/model.ckpt"


def export_case(command, name):
    options = ["--as-version=15"] if "-export-14-as-15" in CASES[name]["flags"] else []
    command("go", "export", EXPORT / name / "model.ckpt", f"{name}.bin.gz", *options)
    return Path(f"{name}.bin.gz")


def contents(path):
    return gzip.decompress(Path(path).read_bytes())


@pytest.mark.parametrize("name", CASES)
def test_the_file_is_katagos_byte_for_byte(command, name):
    data = contents(export_case(command, name))
    assert (len(data), hashlib.sha256(data).hexdigest()) == (CASES[name]["bin_bytes"], CASES[name]["bin_sha256"])
    task = lt.GoTask(init_from=EXPORT / name / "model.ckpt", init_weights="averaged" if "swa" in name else "live")
    inputs, read_back = position_inputs(), lt.load(f"{name}.bin.gz")
    assert_plays_alike(read_back(*inputs)[0], task.eval()(*inputs)[0], inputs, 1e-4)
    assert read_back.network.arch.version == task.network.arch.version


def test_the_flags_of_katagos_script(command):
    flags = ["-checkpoint", TRAINED, "-export-dir", "out", "-model-name", "net", "-filename-prefix"]
    for weights, more in (("live", []), ("averaged", ["-use-swa"])):
        command("go", "export", *flags, weights, *more)
        command("go", "export", TRAINED, "ours.bin.gz", "--name=net", f"--weights={weights}")
        assert Path(f"out/{weights}.bin").read_bytes() == contents("ours.bin.gz")
    assert json.loads(Path("out/metadata.json").read_text()) == {
        "global_step_samples": 6208,
        "total_num_data_rows": 4344,
    }


def test_attention_that_half_precision_could_not_mask_is_exported_only_on_request(command):
    network = lt.GoTask("b7c96h3tfrs", TINY_TRANSFORMER).network
    network.blocks[0].q_proj.weight.detach().mul_(1e4)
    torch.save({"config": network.config, "model": network.state_dict()}, "net.ckpt")
    assert "logits of blocks.0 could reach" in command("go", "export", "net.ckpt", "a.bin", expect=2).err
    command("go", "export", "net.ckpt", "a.bin", "-attn-logit-bound-limit=1e7")
    command("go", "export", "net.ckpt", "b.bin", "-ignore-attn-logit-bound")
    assert "the network's own file" in command("go", "export", "b.bin", "b.bin", expect=2).err


def test_an_average_that_was_never_updated_is_not_shipped(command):
    saved = torch.load(TRAINED, weights_only=True)
    saved["swa_model"]["n_averaged"].zero_()
    torch.save(saved, "early.ckpt")
    assert "live weights" in command("go", "export", "early.ckpt", "a.bin.gz", "--name=net").out
    command("go", "export", TRAINED, "live.bin.gz", "--name=net", "--weights=live")
    command("go", "export", TRAINED, "averaged.bin.gz", "--name=net")
    assert contents("a.bin.gz") == contents("live.bin.gz") != contents("averaged.bin.gz")


def test_the_default_name_is_one_that_the_engine_accepts(command):
    command("go", "export", TRAINED, "my net v1.2/model.bin.gz")
    assert contents("my net v1.2/model.bin.gz").startswith(b"my_net_v1_2\n15\n")


@pytest.mark.parametrize(
    ("kind", "change", "options", "message"),
    [
        ("b2c16-elu", {}, [], "no elu activation"),
        ("b2c16-gelu", {}, [], "no gelu activation"),
        ("b2c16-ap", {}, [], "no attention pooling"),
        ("b1c6nbt", {}, [], "more mid_num_channels than gpool_num_channels"),
        ("b2c16", {"block_kind": [["a", "bottle2"]]}, [], "no bottle2 block"),
        ("b2c16", {"version": 13}, [], "version 13"),
        ("b2c16-rnh", {"version": 14}, [], "from version 15 on"),
        ("b2c16", {}, ["-export-15-or-16-as-17"], "is not implemented"),
        ("b2c16", {}, ["-export-dir=out"], "OUT or --export-dir"),
        ("b2c16", {}, ["--name=a b"], "--name: 'a b' is not accepted"),
        ("b2c16", {}, ["--as-version=14"], "cannot be written as 14"),
    ],
)
def test_what_the_engine_cannot_run_is_refused_before_anything_is_written(command, kind, change, options, message):
    config = config_for_kind(kind) | change
    torch.save({"config": config, "model": GoNetwork(config).state_dict()}, "net.ckpt")
    assert message in command("go", "export", "net.ckpt", "out/model.bin.gz", *options, expect=2).err
    assert not Path("out").exists()


@pytest.mark.slow
@pytest.mark.engine
@pytest.mark.parametrize("name", CASES)
def test_the_engine_computes_what_our_network_does(command, name):
    task = lt.GoTask(init_from=EXPORT / name / "model.ckpt", init_weights="averaged" if "swa" in name else "live")
    options = ["-override-config", "humanSLProfile=rank_5k"] if name == "metadata" else []
    assert_engine_agrees(raw_evaluations(export_case(command, name), *options), task)


@pytest.mark.slow
@pytest.mark.engine
def test_and_for_a_network_that_the_preset_trained(command):
    run = lt.fit("go.yaml", {"trainer.max_steps": 40, "trainer.limit_val_batches": 1})
    assert "averaged weights" in command("go", "export", run.path, "net.bin.gz").out
    assert_engine_agrees(raw_evaluations("net.bin.gz"), lt.load(run.path))
