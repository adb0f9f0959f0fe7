import gzip
import hashlib
import json
import math
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import softplus

import lightning_tasks as lt
from lightning_tasks.datamodules.go import rows
from lightning_tasks.go.kinds import config_for_kind
from lightning_tasks.go.network import GoNetwork
from tests.support import DATA

EXPORT = DATA / "go/export"
CASES = json.loads((EXPORT / "cases.json").read_text())
POSITIONS = json.loads((EXPORT / "positions.json").read_text())
TRAINED = EXPORT / "trained-b2c16-swa/model.ckpt"
GTP_SETTINGS = """rules = tromp-taylor
numSearchThreads = 1
numEigenThreadsPerModel = 1
maxVisits = 2
nnCacheSizePowerOfTwo = 8
nnMutexPoolSizePowerOfTwo = 4
logAllGTPCommunication = false
logSearchInfo = false
logToStderr = false
ponderingEnabled = false
preventCleanupPhase = false
assumeMultipleStartingBlackMovesAreHandicap = false
"""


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
        ("b2c16", {"version": 17}, [], "version 17"),
        ("b2c16", {}, ["--name=a b"], "--name: 'a b' is not accepted"),
        ("b2c16", {}, ["--as-version=14"], "cannot be written as 14"),
    ],
)
def test_what_the_engine_cannot_run_is_refused_before_anything_is_written(command, kind, change, options, message):
    config = config_for_kind(kind) | change
    torch.save({"config": config, "model": GoNetwork(config).state_dict()}, "net.ckpt")
    assert message in command("go", "export", "net.ckpt", "out/model.bin.gz", *options, expect=2).err
    assert not Path("out").exists()


def raw_evaluations(model, *options):
    """The engine's ``kata-raw-nn`` for each position, as lists of numbers by name."""
    Path("gtp.cfg").write_text(GTP_SETTINGS)
    query = ["kata-set-param rootPolicyOptimism 0", "kata-raw-nn 0"]
    script = "".join(f"{line}\n" for position in POSITIONS for line in [*position["gtp"], *query])
    program = ["katago", "gtp", "-model", model, "-config", "gtp.cfg", *options]
    output = subprocess.run(program, input=script, capture_output=True, text=True, check=True).stdout
    for answer in (answer for answer in output.split("\n\n") if "whiteWin" in answer):
        numbers = {}
        for word in answer.split()[1:]:
            if word[0].islower():
                current = numbers[word] = []
            else:
                current.append(float(word))
        yield {name: np.array(values) for name, values in numbers.items()}


def assert_engine_agrees(model, task, *options):
    with np.load(EXPORT / "positions.npz") as file, torch.no_grad():
        outputs = task.eval()(*rows.unpack_inputs({name: torch.from_numpy(file[name]) for name in file.files}))[0]
    for row, (position, engine) in enumerate(zip(POSITIONS, raw_evaluations(model, *options), strict=True)):
        height, width, rules = position["y_size"], position["x_size"], position["rules"]
        side = 1 if position["to_move"] == "W" else -1
        policy = np.append(engine["policy"], engine["policyPass"])
        logits = torch.cat(
            [outputs.policy[row, 0, :-1].view(9, 9)[:height, :width].flatten(), outputs.policy[row, 0, -1:]]
        )
        np.testing.assert_allclose(policy[~np.isnan(policy)], logits[~np.isnan(policy)].softmax(0), rtol=0, atol=2e-5)

        value = outputs.value[row].clone()
        if rules["scoring"] == "AREA" and rules["ko"] != "SIMPLE":
            value[2] = -math.inf
        win, loss, no_result = value.softmax(0).tolist()
        misc, more, decided = outputs.misc[row], outputs.moremisc[row], 1 - no_result
        expected = {
            "whiteWin": (win if side == 1 else loss, 1e-5),
            "whiteLoss": (loss if side == 1 else win, 1e-5),
            "noResult": (no_result, 1e-5),
            "whiteScoreSelfplay": (side * decided * 20 * misc[0], 2e-3),
            "whiteLead": (side * decided * 20 * misc[2], 2e-3),
            "varTimeLeft": (40 * softplus(misc[3]), 2e-3),
            "shorttermWinlossError": (0.5 * softplus(more[0] / 2), 2e-3),
            "shorttermScoreError": (150**0.5 * softplus(more[1] / 2), 2e-3),
            "whiteOwnership": (side * outputs.ownership[row, 0, :height, :width].flatten().tanh(), 5e-5),
        }
        for name, (ours, tolerance) in expected.items():
            np.testing.assert_allclose(engine[name], np.ravel(ours), rtol=0, atol=tolerance, err_msg=name)
        square = decided * ((20 * misc[0]) ** 2 + (20 * softplus(misc[1])) ** 2)
        np.testing.assert_allclose(engine["whiteScoreSelfplaySq"], float(square), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.engine
@pytest.mark.parametrize("name", CASES)
def test_the_engine_computes_what_our_network_does(command, name):
    task = lt.GoTask(init_from=EXPORT / name / "model.ckpt", init_weights="averaged" if "swa" in name else "live")
    options = ["-override-config", "humanSLProfile=rank_5k"] if name == "metadata" else []
    assert_engine_agrees(export_case(command, name), task, *options)


@pytest.mark.slow
@pytest.mark.engine
def test_and_for_a_network_that_the_preset_trained(command):
    run = lt.fit("go.yaml", {"trainer.max_steps": 40, "trainer.limit_val_batches": 1})
    assert "averaged weights" in command("go", "export", run.path, "net.bin.gz").out
    assert_engine_agrees("net.bin.gz", lt.load(run.path))
