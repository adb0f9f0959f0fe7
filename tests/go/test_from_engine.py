"""Engine files as weights. The tolerances are those of the export's check against the engine."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lightning_tasks as lt
from benchmarks.short_runs.inputs import SAMPLE_FILES, TINY_TRANSFORMER
from benchmarks.short_runs.results import metric_lines
from lightning_tasks.datamodules import GoDataModule
from lightning_tasks.go.engine import model_reader
from lightning_tasks.go.engine.model_reader import read_engine_file
from lightning_tasks.go.engine.model_writer import engine_bytes
from tests.go.support import EXPORT, V117, assert_engine_agrees, assert_plays_alike, position_inputs, raw_evaluations
from tests.support import quiet_trainer

FILES = {path.parent.name: path for path in sorted(V117.glob("import/*/model.*.gz"))}
ERRORS = ("shorttermWinlossError", "shorttermScoreError")


@pytest.mark.parametrize("name", ["v8-text", "v10", "v11", "v13"])
def test_an_old_file_gives_what_the_engine_makes_of_it(name):
    recorded = json.loads((FILES[name].parent / "engine.json").read_text())
    evaluations = [{key: np.array(own, float) for key, own in each["optimism0"].items()} for each in recorded]
    assert_engine_agrees(evaluations, lt.load(FILES[name]), (*ERRORS, *["varTimeLeft"] * ("v8" in name)))


def test_a_small_score_error_keeps_its_size_under_the_new_multiplier():
    data = gzip.decompress(FILES["v11"].read_bytes())
    end = data.index(b"@BIN@", data.index(b"bias_miscvaluehead")) + 5 + 6 * 4
    Path("small.bin").write_bytes(data[: end - 4] + np.float32(-12).tobytes() + data[end:])
    head = lt.load("small.bin").network.value_head.linear_moremiscvaluehead
    old, new = 30 * torch.nn.functional.softplus(torch.tensor(-12.0)), torch.nn.functional.softplus(head.bias[1] / 2)
    assert 150 * new.item() ** 2 == pytest.approx(old.item(), rel=0.01)


@pytest.mark.slow
@pytest.mark.engine
def test_a_published_network_goes_through_untouched(command):
    engine = Path(shutil.which("katago")).resolve()
    published = sorted(engine.parent.parent.glob("etc/conda/test-files/**/g170-b6c96-*.bin.gz"))
    if not published:
        pytest.skip("this engine is not conda-forge's, which brings the network")
    command("go", "export", published[0], "again.bin.gz")
    task = lt.load(published[0])
    assert_engine_agrees(raw_evaluations(published[0]), task, (*ERRORS, "varTimeLeft"))
    assert_engine_agrees(raw_evaluations("again.bin.gz"), task)
    assert "no version of KataGo implements" in command("go", "convert", published[0], "a.ckpt", expect=2).err


def test_the_lost_heads_start_from_their_neighbours():
    outputs = lt.load(FILES["v10"])(*position_inputs())[0]
    passing = outputs.policy[:, :, -1]
    torch.testing.assert_close(passing, passing[:, :1] * torch.tensor([1, 0, 0.25, 0, 1, 1]))
    torch.testing.assert_close(
        torch.cat([outputs.misc[:, 4:], outputs.moremisc[:, 2:5]], 1), outputs.value.repeat(1, 3)
    )
    torch.testing.assert_close(outputs.moremisc[:, 5:], outputs.misc[:, :1].repeat(1, 3))
    assert not outputs.seki.any() and not outputs.futurepos.any() and not outputs.scoring.any()


def test_every_command_takes_one(command):
    file, data = EXPORT / "trained-b2c16-swa/model.bin.gz", f"--data.val_path={SAMPLE_FILES[0]}"
    command("validate", f"--from={file}", data, "--data.val_max_rows=16", "--name=file")
    checkpoint = [f"--model.init_from={file.with_name('model.ckpt')}", "--weights=averaged", "--config=go.yaml"]
    command("validate", *checkpoint, data, "--data.val_max_rows=16", "--name=checkpoint")
    (ours,), (theirs,) = metric_lines("runs/file"), metric_lines("runs/checkpoint")
    assert all(ours[key] == pytest.approx(theirs[key], rel=1e-4) for key in ("val/p0loss", "val/vloss", "val/oloss"))
    command("predict", f"--from={file}", f"--data.path={SAMPLE_FILES[0]}", "--trainer.limit_predict_batches=1")
    command("export", f"--from={file}", "--out=net.safetensors")
    assert "holds no averaged weights" in command("validate", f"--from={file}", "--weights=averaged", expect=2).err


def test_a_transformer_of_version_15_may_end_in_an_rms_norm():
    """The first published transformers were written before version 17, which has three more lines for each head."""
    network = lt.GoTask("b4c256h4nbttflrs-fson-silu-rsnh", TINY_TRANSFORMER).network.eval()
    contents = engine_bytes(network, "net").replace(b"net\n17\n", b"net\n15\n", 1)
    for head, added in ((b"model.policy_head\n", b"2\n0\n0\n0\n"), (b"model.value_head\n", b"0\n0\n0\n")):
        contents = contents.replace(head + added, head, 1)
    Path("net.bin").write_bytes(contents)
    inputs = position_inputs()
    assert_plays_alike(lt.load("net.bin")(*inputs)[0], network(*inputs)[0], inputs, 1e-4)


def edited(name, old, new):
    data = gzip.decompress(FILES[name].read_bytes())
    assert old in data
    return data.replace(old, new, 1)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (lambda: b"", "it ends in its header"),
        (lambda: b"<!DOCTYPE html>\n<html>", "'html>' in place of a number"),
        (lambda: edited("v10", b"\n10\n22\n", b"\n7\n22\n"), "is of version 7"),
        (lambda: edited("v10", b"\n10\n22\n", b"\n18\n22\n"), "is of version 18"),
        (lambda: edited("v13", b"150.0", b"100.0"), "100 in place of 150 among its multipliers"),
        (lambda: edited("v13", b"1\n1\n@BIN@", b"2\n2\n@BIN@"), "among its dilations"),
        (lambda: edited("v13", b"3\n3\n22\n", b"9000\n9000\n22\n"), "it ends in 'model.conv_spatial'"),
        (lambda: edited("v13", b"ACTIVATION_", b"ACTIVATION_X"), "is not an activation"),
        (lambda: edited("v13", b"trunk", b"trunk") + b"more", "more follows"),
    ],
)
def test_what_is_wrong_is_named(contents, message):
    Path("net.bin").write_bytes(contents())
    with pytest.raises(lt.InputError, match=f"net.bin: .*{message}"):
        lt.load("net.bin")


def test_a_download_that_was_cut_short_and_one_that_is_too_large(monkeypatch):
    Path("cut.bin.gz").write_bytes(FILES["v13"].read_bytes()[:-100])
    with pytest.raises(lt.InputError, match=r"cannot be unpacked.*Download or export it again"):
        lt.load("cut.bin.gz")
    monkeypatch.setattr(model_reader, "MAX_BYTES", 1000)
    with pytest.raises(lt.InputError, match="unpacks to more than"):
        lt.load(FILES["v13"])


with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    WHOLE = [gzip.decompress(FILES[name].read_bytes()) for name in ("v8-text", "v13")]
    WHOLE.append(engine_bytes(lt.GoTask("b7c96h3tfrs-rsnh-meta", TINY_TRANSFORMER).network, "net"))
WORDS = [b"", b"0", b"1", b"2", b"3", b"-1", b"9000", b"1e99", b"nan", b"\xff", b"@BIN@", b"gpool_block"]


@settings(max_examples=200)
@given(st.sampled_from(WHOLE), st.randoms(use_true_random=True), st.sampled_from([None, *WORDS]))
def test_damage_gives_an_error_or_a_network(whole, random, word):
    lines = whole.split(b"\n")
    place = random.choice([number for number, line in enumerate(lines) if len(line) < 60 and line.isascii()])
    Path("net.bin").write_bytes(b"\n".join(lines[:place] + ([] if word is None else [word, *lines[place + 1 :]])))
    try:
        config, weights = read_engine_file(Path("net.bin"))
    except lt.InputError as error:
        assert str(error).startswith("net.bin: ") and "\n" not in str(error)
    else:
        lt.GoTask(None, config).network.load_state_dict(weights)


def test_a_network_from_an_engine_file_keeps_its_score_deviation_apart_also_after_a_resume():
    task = lt.GoTask(init_from=V117 / "import/v10/model.bin.gz")
    trainer = quiet_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(task, GoDataModule(SAMPLE_FILES[0], batch_size=2))
    trainer.save_checkpoint("a.ckpt")
    tasks = [task, lt.GoTask.load_from_checkpoint("a.ckpt"), lt.GoTask()]
    assert [task.loss.detaches_score_stdev for task in tasks] == [True, True, False]
