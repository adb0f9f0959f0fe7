"""One forward and backward pass against KataGo's. The tolerances are those stated with the reference values."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.short_runs.results import metric_lines
from lightning_tasks import GoTask, InputError
from lightning_tasks.datamodules.go import rows
from lightning_tasks.datamodules.go.arrays import BOARD_TARGETS, GLOBALS, POLICY_TARGETS
from lightning_tasks.go.layers.basic import BatchRenorm
from lightning_tasks.go.layers.blocks import Attention
from lightning_tasks.go.layers.heads import estimates
from lightning_tasks.go.losses import EVALUATION_SEKI_SCALE
from lightning_tasks.go.recipe import parameter_groups, v117_parameter_groups
from lightning_tasks.go.regularisers import logit_penalty
from tests.go.support import assert_plays_alike

pytestmark = pytest.mark.reference

CASES_OF_2024 = ["fixup", "fixscale", "bnorm", "brenorm", "fixbrenorm", "fixscaleonenorm", "attention_pos13"]
TRANSFORMERS = ["rope", "grouped_bnh", "nested_rsnh", "mixed_rnh_meta", "conv15_rnh"]
CASES = [*CASES_OF_2024, "v117_centred", "v117_qvalues", *TRANSFORMERS]
OUR_NAME = {"miscvalue": "misc", "moremiscvalue": "moremisc", "scoremean": "score_mean", "scorestdev": "score_stdev"}


def load_batch(path, chosen=slice(None)):
    with np.load(path) as file:
        return {name: torch.from_numpy(file[name][chosen]) for name in file.files}


def assert_outputs_close(actual, expected, name):
    np.testing.assert_allclose(actual.detach().numpy(), expected, rtol=1e-4, atol=1e-5, err_msg=name)


class Case:
    def __init__(self, reference, name, mode):
        self.folder = folder = reference / ("go-current/cases" if name in TRANSFORMERS else "go/cases") / name
        self.expected = expected = json.loads((folder / "expected.json").read_text())
        self.arrays = dict(np.load(folder / "outputs.npz"))
        options = expected["loss_options"] | ({} if name in CASES_OF_2024 else {"scoring_loss_scale": 0.25})
        self.task = task = GoTask(init_from=folder / "model.ckpt", init_counters=True, **options).train(mode == "train")
        for layer in task.modules():
            if isinstance(layer, BatchRenorm):
                layer.set_renorm_limits(*(expected["brenorm"][key] for key in ("rmax", "dmax", "avg_momentum")))
        batch = load_batch(folder / "rows.npz")
        batch |= {rows.SYMMETRY: expected["symmetry"], rows.HISTORY_KEPT: torch.tensor(expected["history_kept"])}
        inputs, targets = rows.unpack_inputs(batch), rows.unpack_targets(batch, task.network.arch.has_q_values)
        self.inputs, self.heads = inputs, task(*inputs)
        seki_scale = task.seki.update(inputs, targets) if mode == "train" else EVALUATION_SEKI_SCALE
        self.total, metrics = task.loss(self.heads, inputs, targets, seki_scale)
        self.metrics = dict(zip(task.loss.names, metrics.tolist(), strict=True))


@pytest.mark.parametrize("mode", ["eval", "train"])
@pytest.mark.parametrize("name", CASES)
def test_outputs_and_every_loss_term(reference, name, mode):
    case = Case(reference, name, mode)
    stored_mode = "eval" if case.expected["train_outputs_equal_eval"] else mode
    checked = 0
    for heads_name, outputs in zip(("main", "intermediate"), case.heads, strict=False):
        ours = outputs._asdict() | estimates(outputs, case.task.network.arch.version)._asdict()
        for key in (key for key in case.arrays if key.startswith(f"{stored_mode}/{heads_name}/")):
            quantity = key.rpartition("/")[2]
            assert_outputs_close(ours[OUR_NAME.get(quantity, quantity)], case.arrays[key], key)
            checked += 1
    assert checked == 17 * len(case.heads)

    expected = {key.removesuffix("_sum"): value for key, value in case.expected[mode]["metrics"].items()}
    actual = (
        case.metrics
        | dict(zip(case.task.train_metrics.norm_names, case.task.train_metrics.weight_norms().tolist(), strict=True))
        | {"nsamp": 6}
    )
    if name not in CASES_OF_2024:
        # v1.17 measures other norms of other groups, and reports the q-value losses as 0 where there are none.
        expected = {k: v for k, v in expected.items() if not k.startswith("norm_") and (k in actual or v != 0)}
        actual = {key: value for key, value in actual.items() if not key.startswith("norm_")}
    assert actual == pytest.approx(expected, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_gradients_and_updated_state(reference, name):
    case = Case(reference, name, "train")
    case.total.backward()
    network, expected = case.task.network, case.expected["train"]
    norms = {key: float(parameter.grad.norm()) for key, parameter in network.named_parameters()}
    assert np.linalg.norm(list(norms.values())) == pytest.approx(expected["grad_norm"], rel=1e-3)
    assert norms.keys() == expected["grad_norm_by_tensor"].keys()
    for key, norm in norms.items():
        if not key.endswith("linear_s3.bias"):  # it cancels in a softmax and gets only rounding noise
            assert norm == pytest.approx(expected["grad_norm_by_tensor"][key], rel=1e-3, abs=1e-5), key
    np.testing.assert_allclose(
        network.conv_spatial.weight.grad, case.arrays["train/grad/conv_spatial.weight"], rtol=1e-3, atol=1e-5
    )
    for key in (key for key in case.arrays if key.startswith("train/buffers_after/")):
        assert_outputs_close(network.state_dict()[key.rpartition("/")[2]], case.arrays[key], key)
    seki = [float(case.task.seki.total), case.task.seki.weight]
    assert seki == pytest.approx(list(expected["seki_state_after"].values()), rel=1e-4)
    groups = (parameter_groups if name in CASES_OF_2024 else v117_parameter_groups)(network)
    assert {key: list(group) for key, group in groups.items() if group} == case.expected["groups"]


@pytest.mark.parametrize("name", TRANSFORMERS[:2])
def test_the_penalty_on_attention_logits(reference, name):
    case, bounds = Case(reference, name, "train"), []
    expected, network = case.expected["attention_penalty"], case.task.network
    network(*case.inputs, logit_bounds=bounds)
    penalty, largest = logit_penalty(bounds, expected["cap"], expected["batch_frac"])
    assert [penalty.item(), largest] == pytest.approx([expected["alogitpen_sum"], expected["alogitubmax_batch"]], 1e-4)
    penalty.backward()
    gradients = [parameter.grad for parameter in network.parameters() if parameter.grad is not None]
    assert torch.nn.utils.get_total_norm(gradients) == pytest.approx(expected["grad_norm"], rel=1e-3)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_the_file_of_version_17_is_written_byte_for_byte_and_read_back(reference, command, name):
    case = Case(reference, name, "eval")
    theirs = gzip.decompress((case.folder / "model.bin.gz").read_bytes())
    for source in ("model.ckpt", "model.bin.gz"):
        outcome = command("go", "export", case.folder / source, f"{name}.bin")
        assert ("refuse its ffng" in outcome.err) == ("mixed" in name) != ("needs KataGo 1.17" in outcome.out)
        assert source == "model.bin.gz" or Path(f"{name}.bin").read_bytes() == theirs
    bounds = [layer.logit_bound() for layer in case.task.modules() if isinstance(layer, Attention)]
    assert bounds == pytest.approx(case.expected["export"]["attention_logit_bounds"], rel=1e-4)
    for file in (case.folder / "model.bin.gz", f"{name}.bin"):
        assert_plays_alike(GoTask(init_from=file).eval()(*case.inputs)[0], case.heads[0], case.inputs, 2e-5)


@pytest.mark.parametrize("name", ["registers", "gates_dilated", "gab", "tab", "tab_mixing"])
def test_an_experiment_is_refused_by_name(reference, name):
    with pytest.raises(InputError, match=r"config key \w+: an experiment of KataGo v1.17 that no engine can run"):
        GoTask(init_from=reference / "go-current/cases" / name / "model.ckpt")


@pytest.mark.parametrize("symmetry", range(8))
def test_decoding(reference, symmetry):
    expected = np.load(reference / "go/decoding.npz")
    batch = load_batch(reference / "go/benchmark_data_1024.npz", expected["rows"])
    batch |= {rows.SYMMETRY: symmetry, rows.HISTORY_KEPT: torch.from_numpy(expected[f"sym{symmetry}/history_kept"])}
    inputs, targets = rows.unpack_inputs(batch), rows.unpack_targets(batch)
    actual = {
        "binaryInputNCHW": inputs.planes,
        GLOBALS: inputs.global_inputs,
        POLICY_TARGETS: targets.visits,
        BOARD_TARGETS: targets.board,
    }
    for name, tensor in actual.items():
        np.testing.assert_array_equal(tensor, expected[f"sym{symmetry}/{name}"], err_msg=name)


@pytest.mark.parametrize(("weights", "stored"), [("auto", "model"), ("averaged", "swa_model")])
def test_a_checkpoint_as_katago_saved_it(reference, weights, stored):
    folder = reference / "go/as_saved"
    chosen = json.loads((folder / "contents.json").read_text())["eval_rows"]
    task = GoTask(init_from=folder / "checkpoint.ckpt", init_weights=weights).eval()
    outputs = task(*rows.unpack_inputs(load_batch(reference / "go/benchmark_data_1024.npz", chosen)))[0]
    expected = np.load(folder / "outputs.npz")
    for name in ("policy", "value", "miscvalue", "moremiscvalue", "ownership"):
        assert_outputs_close(getattr(outputs, OUR_NAME.get(name, name)), expected[f"{stored}/{name}"], name)


def test_validate_gives_katagos_loss_terms(reference, command):
    folder = reference / "go/cases/fixup"  # the one case without symmetry or history masking
    options = [
        "--model.init_from",
        folder / "model.ckpt",
        "--data.val_path",
        folder / "rows.npz",
        "--data.batch_size=4",
    ]
    command("validate", "--config", "go.yaml", "--name", "check", *options)
    (line,) = metric_lines("runs/check")
    for key, value in json.loads((folder / "expected.json").read_text())["eval"]["metrics"].items():
        expected = value / 6 if key.endswith("_sum") else value
        assert line[f"val/{key.removesuffix('_sum')}"] == pytest.approx(expected, rel=1e-4, abs=1e-6), key
