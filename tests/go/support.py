"""What the engine makes of a model file, beside what a network of ours computes."""

import json
import math
import subprocess
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import softplus

from lightning_tasks.datamodules.go import rows
from tests.support import DATA

EXPORT = DATA / "go/export"
V117 = DATA / "go/v1.17"
POSITIONS = json.loads((EXPORT / "positions.json").read_text())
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


def position_inputs():
    with np.load(EXPORT / "positions.npz") as file:
        return rows.unpack_inputs({name: torch.from_numpy(file[name]) for name in file.files})


@torch.no_grad()
def assert_engine_agrees(evaluations, task, leaving_out=()):
    outputs = task.eval()(*position_inputs())[0]
    for row, (position, engine) in enumerate(zip(POSITIONS, evaluations, strict=True)):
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
            if name not in leaving_out:
                np.testing.assert_allclose(engine[name], np.ravel(ours), rtol=0, atol=tolerance, err_msg=name)
        square = decided * ((20 * misc[0]) ** 2 + (20 * softplus(misc[1])) ** 2)
        np.testing.assert_allclose(engine["whiteScoreSelfplaySq"], float(square), rtol=1e-4)


def assert_plays_alike(actual, expected, inputs, tolerance):
    """In all that an engine file holds."""
    on_board = torch.nn.functional.pad(inputs.planes[:, :1].flatten(2), (0, 1), value=1)
    played = [0, *range(5, expected.policy.shape[1])]
    held = [
        (own.policy[:, played] * on_board, own.value, own.misc[:, :4], own.moremisc[:, :2], own.ownership)
        for own in (actual, expected)
    ]
    torch.testing.assert_close(*held, rtol=0, atol=tolerance)
