"""The reader, and the choice among candidates."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import lightning_tasks as lt
from benchmarks.short_runs.inputs import write_bank
from lightning_tasks import HandwritingTask
from lightning_tasks.datamodules import HandwritingDataModule
from lightning_tasks.datamodules.handwriting.font import set_letters, set_word
from lightning_tasks.datamodules.handwriting.letters import encode_letters, joined
from lightning_tasks.datamodules.handwriting.tokens import WORD, inputs_and_targets
from lightning_tasks.handwriting.recognizer import Recognizer, ctc_log_likelihoods, reader_loss, reads_as
from lightning_tasks.handwriting.writer import Row, Word, Writer
from tests.handwriting.support import quick_handwriting
from tests.support import quiet_trainer

SMALL = {"num_layers": 1, "width": 32, "max_length": 200, "max_text_length": 6, "rotary": True}


def tokens_of(*texts):
    return torch.from_numpy(inputs_and_targets([encode_letters(joined(set_letters(text))) for text in texts])[0])


@given(st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=4), min_size=1, max_size=3), st.integers(8, 12))
def test_ctc_and_its_gradient_are_torchs(texts, points):
    logits = torch.randn(len(texts), points, 4, generator=torch.Generator().manual_seed(0)).requires_grad_()
    labels = torch.tensor([[*text, *[0] * (5 - len(text))] for text in texts])
    lengths = [points] * len(texts), list(map(len, texts))
    expected = -functional.ctc_loss(logits.log_softmax(2).transpose(0, 1), labels, *lengths, reduction="none")
    found = ctc_log_likelihoods(logits.log_softmax(2), labels)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(values.sum(), logits) for values in (found, expected)))


def test_a_text_with_too_little_ink_teaches_nothing():
    assert reader_loss(torch.randn(1, 2, 4).log_softmax(2), torch.tensor([[1, 2, 3]])) == 0


def test_a_reading_drops_blanks_and_repeats():
    read = functional.one_hot(torch.tensor([[1, 1, 0, 1, 2, 2]] * 3)).float()
    assert reads_as(read, torch.tensor([[1, 1, 2], [1, 2, 0], [1, 1, 0]])).tolist() == [True, False, False]


def test_the_reader_sees_neither_padding_nor_where_letters_end():
    reader, tokens = Recognizer(3), tokens_of("ab", "abacus")
    labels, bare = torch.tensor([[1, 2]]), tokens_of("ab")[tokens_of("ab") != WORD][None]
    torch.testing.assert_close(*(ctc_log_likelihoods(reader(own), labels) for own in (tokens[:1], bare)))


def test_a_monotonic_network_sees_a_letter_and_its_neighbours_and_no_other():
    task, tokens = HandwritingTask(**SMALL), tokens_of("llll")
    logits, changed = (task(tokens, torch.tensor([[1, 1, 1, last, 0, 0]])) for last in (1, 2))
    third_letter = (tokens[0] == WORD).nonzero()[3].item()
    assert (logits != changed).any(dim=2)[0].nonzero()[0].item() == third_letter


def test_the_likeliest_candidate_that_reads_rightly_is_kept_and_a_word_without_one_is_named(monkeypatch):
    def write_rows(_, rows, *args, **kwargs):
        numbers = [(row.parts[0], row.key[2] if len(row.key) > 2 else 0) for row in rows]
        return [[Word(text, set_word("abcd"[n]), True, text == "good" and n in (1, 2), n)] for text, n in numbers]

    monkeypatch.setattr(Writer, "write_rows", write_rows)
    page = HandwritingTask(**SMALL).write("good bad", candidates=4)
    assert page.unsure == [1] and all(map(np.array_equal, [word.points for word in page.words], map(set_word, "cd")))


@pytest.mark.slow
def test_it_learns_to_spell_and_read_words_that_it_never_saw():
    torch.manual_seed(0)
    held_out = ["lol", "loll", "ooll"]
    bank = write_bank(words=["l", "o", "lo", "ol", "oo", "ll", "llo", "olo", "loo", "oll", "ool", "olol", "lloo"])
    task = HandwritingTask(**SMALL, optimizer="muon", lr_decay_every_n_steps=110)
    data = HandwritingDataModule(
        bank, write_bank("val.json", held_out), batch_size=4, num_words=1, train_size=640, seed=0
    )
    (trainer := quiet_trainer(max_steps=160)).fit(task, data)
    assert trainer.callback_metrics["val/read"] == 1 and trainer.callback_metrics["val/spelt"] > 0.6
    page = task.write(" ".join(held_out))
    assert page.unsure == []
    for word in page.words:  # judged without the reader: an l rises 0.3 above the baseline, and an o 0.13
        assert (np.diff((word.points[:, 1] < -0.2).astype(int)) == 1).sum() == word.text.count("l")

    row = Row(("lo",), (0,), 0.0)
    task.network.reader.characters.weight.data[[2, 3]] = task.network.reader.characters.weight.data[[3, 2]]
    assert not task.writer.write_rows([row])[0][0].is_sure


@pytest.mark.slow
def test_the_command_names_unsure_words_and_an_export_keeps_the_reader(command):
    command("fit", *quick_handwriting("--name=a"))
    said = command("handwriting", "write", "one cane", "--from=runs/a", "--candidates=2", "--redo=1").err
    assert "unsure of its spelling of 'one', 'cane'. Give --redo 0,1,1 " in said
    exported = lt.export("runs/a", "hand.safetensors")
    assert HandwritingTask(init_from=exported).write("one").svg() == lt.load("runs/a").write("one").svg()


@pytest.mark.parametrize("off", ["monotonic", "reader"])
def test_each_works_without_the_other(off):
    task, data = (
        HandwritingTask(**SMALL, **{off: False}),
        HandwritingDataModule(write_bank(), batch_size=2, num_words=1),
    )
    quiet_trainer(max_steps=1, num_sanity_val_steps=0).fit(task, data)
    assert [word.text for word in task.write("an ace").words] == ["an", "ace"]
