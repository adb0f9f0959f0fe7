"""Against what the original gave. Its data has no licence, so the values are kept outside the project."""

import json
import zipfile
from functools import cache

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from safetensors.torch import load_file

from lightning_tasks import HandwritingTask
from lightning_tasks.datamodules.handwriting import tokens
from lightning_tasks.datamodules.handwriting.alphabet import ORIGINAL_ALPHABET, text_ids
from lightning_tasks.datamodules.handwriting.batches import thinned
from lightning_tasks.datamodules.handwriting.files import read_bank
from lightning_tasks.handwriting.layout import lay_out_as_original
from lightning_tasks.handwriting.sampling import sample
from tests.support import quiet_trainer

pytestmark = pytest.mark.reference
bank_in = cache(read_bank)


@pytest.fixture
def folder(reference):
    return reference / "handwriting"


@pytest.fixture
def values(folder):
    return json.loads((folder / "values.json").read_text())


@pytest.fixture
def arrays(folder):
    return np.load(folder / "tokens.npz")


@pytest.fixture
def io(folder):
    return load_file(folder / "tiny_model_io.safetensors")


def assert_within(actual, expected, tolerance):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.slow
def test_tokens_decoding_and_layout(folder, values, arrays):
    assert values["alphabet"] == ORIGINAL_ALPHABET and len(values["examples"]) == 10
    for number, example in enumerate(values["examples"]):
        bank, x = bank_in(folder / f"{example['bank']}.json.zip"), arrays[f"{number}.x"]
        texts = [bank.texts[index] for index in example["indices"]]
        assert " ".join(texts) == example["text"]
        assert text_ids([example["text"]], ORIGINAL_ALPHABET, 50)[0].tolist() == example["context"]
        row = np.concatenate(tokens.encode_words([bank.words[index] for index in example["indices"]]))
        assert example["truncated"] == (len(row) >= len(x))
        inputs, targets = tokens.inputs_and_targets([row[: len(x) - 1]], example["max_seq_length"])
        assert inputs[0].tolist() == x.tolist() and targets[0].tolist() == arrays[f"{number}.y"].tolist()

        words = tokens.decode_words(x, lower_edges=True)
        assert list(map(len, words)) == arrays[f"{number}.word_lengths"].tolist()
        assert_within(np.vstack(tokens.decode_polar(x, lower_edges=True)), arrays[f"{number}.polar"], 1e-9)
        assert_within(np.vstack(words), arrays[f"{number}.points"], 1e-9)
        assert_within(np.vstack(lay_out_as_original(words, texts[: len(words)], 1.0)), arrays[f"{number}.layout"], 1e-9)


def test_the_bins_and_their_edges(arrays):
    assert_within(tokens.RADIUS_EDGES, arrays["r_edges"], 1e-12)
    assert_within(tokens.ANGLE_EDGES, arrays["theta_edges"], 1e-12)
    assert tokens.encode_polar(*arrays["edge.polar"].T).tolist() == arrays["edge.tokens"].ravel().tolist()


def test_thinning(folder, values, arrays):
    case = values["downsample"]
    word = bank_in(folder / f"{case['bank']}.json.zip").words[case["index"]]
    assert_within(thinned(word, case["fraction"]), arrays["downsample.points"], 1e-12)


def test_a_bank_reads_alike_zipped_and_plain(folder, tmp_path):
    with zipfile.ZipFile(folder / "easybank.json.zip") as archive:
        (tmp_path / "plain.json").write_bytes(archive.read(archive.namelist()[0]))
    plain, zipped = read_bank(tmp_path / "plain.json"), bank_in(folder / "easybank.json.zip")
    assert len(plain) == 1102 and plain.texts == zipped.texts
    assert np.array_equal(np.vstack(plain.words), np.vstack(zipped.words))


@pytest.mark.slow
def test_bin_centres_come_closer_than_lower_edges(folder):
    def error(word, lower_edges):
        decoded = tokens.decode_words(tokens.encode_words([word])[0], lower_edges)[0]
        return np.hypot(*(decoded - (word - word[0]))[:, :2].T).max()

    words = bank_in(folder / "bigbank_3500.json.zip").words[:300]
    assert np.median([error(word, False) for word in words]) < np.median([error(word, True) for word in words]) / 3


def test_logits_and_losses(folder, values, io):
    batch, expected = (io["x"], io["context"], io["y"]), values["tiny_model"]
    loader = torch.utils.data.DataLoader([batch], batch_size=None)
    for on_padding, name in ((True, "loss_with_padding"), (False, "loss_without_padding")):
        task = HandwritingTask(init_from=folder / "tiny_checkpoint.pt", loss_on_padding=on_padding)
        assert sum(weight.numel() for weight in task.parameters()) == expected["parameters"]
        assert_within(task(io["x"], io["context"])[:, ::4].detach(), io["logits_every_4th"], 1e-4)
        assert_within(task.training_step(batch, 0).item(), expected[name], 1e-5)
        assert_within(quiet_trainer().validate(task, loader, verbose=False)[0]["val/loss"], expected[name], 1e-5)


def test_greedy_tokens(folder, io):
    network = HandwritingTask(init_from=folder / "tiny_checkpoint.pt").network
    written = sample(network, io["greedy_prompt"], io["greedy_context"], 128, stop_at_end=False)
    for ours, theirs in zip(written.tolist(), io["greedy_tokens"].tolist(), strict=True):
        end = [*theirs, tokens.END].index(tokens.END) + 1
        assert ours[:end] == theirs[:end]


def test_five_further_updates(folder, values, io):
    class Losses(Callback):
        seen, rates = [], set()

        def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
            self.seen.append(outputs["loss"].item())
            self.rates.add(trainer.optimizers[0].param_groups[0]["lr"])

    file = folder / "tiny_checkpoint.pt"
    task = HandwritingTask(init_from=file, init_optimizer=True, init_schedule=True, loss_on_padding=True)
    loader = torch.utils.data.DataLoader([(io["x"], io["context"], io["y"])] * 5, batch_size=None)
    quiet_trainer(max_epochs=1, max_steps=5, callbacks=[Losses()]).fit(task, loader)
    assert_within(Losses.seen, values["tiny_model"]["next_5_step_losses"], 1e-3)
    assert Losses.rates == {5e-3}


def test_the_originals_file_writes_and_fine_tunes(command, folder):
    file = folder / "tiny_checkpoint.pt"
    assert "Wrote page.svg: 2 words" in command("handwriting", "write", "two words", "--from", file).out
    options = [f"--model.init_from={file}", f"--data.path={folder / 'easybank.json.zip'}", "--data.val_size=4"]
    out = command("fit", "--config=handwriting-paper.yaml", *options, "--trainer.max_steps=2").out
    assert "2 layers of 32" in out and "too long for the model" in out
