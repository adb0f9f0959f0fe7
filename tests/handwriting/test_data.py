import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks.short_runs.inputs import WORDS, item, write_bank
from benchmarks.short_runs.results import assert_identical
from lightning_tasks import InputError
from lightning_tasks.datamodules import HandwritingDataConfig, HandwritingDataModule
from lightning_tasks.datamodules.handwriting import files, tokens
from lightning_tasks.datamodules.handwriting.alphabet import text_of
from lightning_tasks.datamodules.handwriting.bank import Bank
from lightning_tasks.datamodules.handwriting.batches import Augmentation, thinned
from lightning_tasks.datamodules.handwriting.files import read_bank
from lightning_tasks.datamodules.handwriting.font import font_bank, font_test_bank
from lightning_tasks.datamodules.handwriting.spec import TokenRequirements
from tests.handwriting.support import stroke


def served(max_length=1500, max_text_length=50, **settings):
    data = HandwritingDataModule(write_bank(), **{"batch_size": 4, "train_size": 128, "seed": 0} | settings)
    data.data_spec("fit", TokenRequirements(None, max_length, max_text_length))
    return data


@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.integers(0, 1000))
def test_tokens_decode_to_the_words(counts, seed):
    words = [stroke(count, np.random.default_rng([seed, count])) for count in counts]
    row = np.concatenate(tokens.encode_words(words))
    assert tuple(row[:2]) == tuple(tokens.OPENING)
    for word, decoded in zip(words, tokens.decode_words(np.append(row, [tokens.END, 400, 3])), strict=True):
        assert decoded[:, 2].tolist() == word[:, 2].tolist()
        np.testing.assert_allclose(np.diff(decoded, axis=0), np.diff(word, axis=0), atol=0.004)


@given(st.integers(2, 400), st.floats(0, 0.99))
def test_thinning_keeps_the_points_of_linspace(count, removed):
    word = stroke(count)
    kept = np.linspace(0, count - 1, max(2, int(count * (1 - removed)))).astype(int)
    assert np.array_equal(thinned(word, removed), word[[*kept, count]])


@given(st.lists(st.text(st.characters(categories=["L", "N", "P"]), min_size=1, max_size=5), min_size=1, max_size=4))
def test_any_text_survives_a_file(tmp_path_factory, texts):
    path = tmp_path_factory.mktemp("bank") / "bank.json"
    items = [{"text": text, "points": stroke(3 + number).tolist()} for number, text in enumerate(texts)]
    path.write_text(json.dumps(items, ensure_ascii=False), encoding="utf-8")
    assert read_bank(path).texts == [files.tidied(text) for text in texts]


def test_files_as_people_save_them_read_alike():
    clean, text = read_bank(write_bank()), json.dumps([item(word) for word in WORDS], indent=1)
    Path("BOM ü.JSON").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    Path("wide.json").write_bytes(text.encode("utf-16"))
    Path("lines.jsonl").write_text("\n".join(json.dumps(item(word)) for word in WORDS))
    with zipfile.ZipFile("packed.ZIP", "w") as archive:
        archive.writestr("__MACOSX/._bank.json", b"\0\5\26\7")
        archive.writestr("bank.json", text)
    Path("saves").mkdir()
    write_bank("saves/first.json", WORDS[:10]), write_bank("saves/later.json")
    for name in ("BOM ü.JSON", "wide.json", "lines.jsonl", "packed.ZIP", "saves"):
        bank = read_bank(Path(name))
        assert bank.texts == clean.texts and np.array_equal(np.vstack(bank.words), np.vstack(clean.words))


def write_in_pixels(name, words, line_height=0, pixels=500):
    points = [np.array(item(word)["points"]) * [pixels, pixels, 1] for word in words]
    points = [word + np.array([0, number % 8 * line_height, 0]) for number, word in enumerate(points)]
    Path(name).write_text(json.dumps([{"text": t, "points": p.tolist()} for t, p in zip(words, points, strict=True)]))
    return Path(name)


@pytest.mark.parametrize("line_height", [0, 300])
def test_pixels_on_one_line_or_all_over_a_page_are_brought_to_size_and_to_a_baseline(line_height):
    words = read_bank(write_in_pixels("pixels.json", WORDS, line_height)).words
    assert np.median([np.ptp(word[:, 1]) for word in words]) == pytest.approx(0.3)
    assert all(0 <= word[:, 1].max() < 0.07 for word in words)


def test_files_in_different_units_come_to_one_size_and_units_mixed_within_a_file_are_refused():
    Path("mixed").mkdir()
    alone = read_bank(write_in_pixels("mixed/a.json", WORDS))
    write_in_pixels("mixed/b.json", WORDS, pixels=50)
    np.testing.assert_allclose(np.vstack(read_bank(Path("mixed")).words), np.vstack(alone.words * 2), atol=1e-9)
    Path("both.json").write_text(Path("mixed/a.json").read_text() + Path("mixed/b.json").read_text())
    with pytest.raises(InputError, match=r"both\.json: many words are \d+ times as large"):
        read_bank(Path("both.json"))


@pytest.mark.parametrize(
    ("name", "kind"), [("a.json", "JPEG"), ("a.zip", "JPEG"), ("a.inkml", "JPEG"), ("a.pdf", "PDF"), ("a.svg", "SVG")]
)
def test_a_file_of_another_kind_is_named(name, kind):
    if kind == "SVG":
        Path(name).write_text('<svg xmlns="http://www.w3.org/2000/svg"></svg>')
    else:
        Image.new("RGB", (8, 8)).save(name, kind)
    with pytest.raises(InputError, match=f"{name}: is in the {kind} format.*InkML"):
        read_bank(Path(name))


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ('{"text": "b", "points": [[0, 0, 1]', "not valid JSON near item 2"),
        ('{"text": "b"}', r"item 2 \('b'\) has no points"),
        ('{"text": "b", "points": []}', "item 2 .* has no points"),
        ('{"points": [[0, 0, 1]]}', "item 2 has no text"),
        ('{"text": " ", "points": [[0, 0, 1]]}', "item 2 has no text"),
        ('{"text": "b", "points": [[0, 0, 1], [NaN, 0, 1]]}', "item 2 .* as point 2. Give finite"),
        ('{"text": "b", "points": [[0, 1e999, 1]]}', "item 2 .* as point 1. Give finite"),
        ('{"text": "b", "points": [[0, 0, 1], [1, 1]]}', "item 2 .* three numbers"),
        ('{"text": "b", "points": [[0, 0, 2]]}', "item 2 .* wrong pen"),
        ('{"text": "b", "points": [[0, 0, 0], [1, 1, 0], [2, 0, 0], [3, 1, 1]]}', "item 2 .* draws no line"),
        ("7", "item 2 is a int"),
    ],
)
def test_a_bad_item_is_named(second, message):
    Path("bad.json").write_text(f"[{json.dumps(item('a'))}, {second}]")
    with pytest.raises(InputError, match=f"bad.json: .*{message}"):
        read_bank(Path("bad.json"))


def test_a_bad_bank_is_refused_before_a_folder_is_made(command, monkeypatch):
    Path("empty.json").write_text("[]")
    Path("torn.zip").write_bytes(b"PK\3\4")
    with zipfile.ZipFile("large.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("bank.json", " " * 200_000)
    monkeypatch.setattr(files, "MAX_BYTES", 100_000)
    write_bank("one.json", ["word"])
    cases = {"empty.json": "no recordings", "torn.zip": "cannot be unpacked", "one.json": "too small to split"}
    for name, message in (cases | {"large.zip": "limit of 100,000 bytes", "absent.json": ""}).items():
        error = command("fit", "--config=handwriting-laptop.yaml", f"--data.path={name}", expect=2).err
        assert name in error and message in error
    assert not Path("runs").exists()


def test_validation_shares_no_text_with_training_and_stays_when_words_are_added():
    bank = font_bank()
    training, held_out = bank.split(0.05)
    assert not set(training.texts) & set(held_out.texts) and set(held_out.alphabet) <= set(training.alphabet)
    fewer = Bank(bank.texts[:9000], bank.words[:9000], "")
    assert len(set(fewer.split(0.05)[1].texts) & set(held_out.texts)) > 0.9 * len(set(fewer.split(0.05)[1].texts))


def test_recordings_in_val_path_leave_training():
    data = HandwritingDataModule(write_in_pixels("all.json", [*WORDS, "lab"]), write_in_pixels("val.json", ["a", "ca"]))
    assert data.check_input("fit").startswith(f"{len(WORDS)} words")


def test_the_test_split_is_neither_trained_nor_validated_on():
    bank, val = write_bank(), write_bank("val.json", ["nan", "can"])
    with pytest.raises(InputError, match="there is no test split"):
        HandwritingDataModule(bank, val).check_input("test")
    test = write_bank("test.json", ["aa", "nan", "once"])
    assert HandwritingDataModule(bank, val, test).check_input("test") == "1 words from test.json"
    assert HandwritingDataModule(test, test_path=test).check_input("test") == "3 words from test.json"
    assert len(font_test_bank()) > 300 and not set(font_test_bank().texts) & set(font_bank().texts)


def test_training_keeps_the_slant_of_a_hand():
    augmentation, generator = served()._augmentation, np.random.default_rng(0)
    assert np.mean([augmentation.distortion(generator)[1, 0] for _ in range(200)]) == pytest.approx(0, abs=0.003)


def test_settings_without_effect_are_declared():
    data = served()
    assert set(data.unused_settings("fit")) == {"spacing", "splice"}
    data.data_spec("fit", TokenRequirements(monotonic=True))
    assert set(data.unused_settings("fit")) == {"downsample_mean", "downsample_width", "drop_probability"}
    assert {"shear", "scale"} <= set(HandwritingDataModule().unused_settings("fit"))
    assert "val_fraction" in served(val_path=write_bank("val.json", ["nan"])).unused_settings("fit")


def test_a_character_that_only_too_long_words_have_is_not_known():
    bank = write_bank(words=[*WORDS, "anaconda"])
    data = HandwritingDataModule(bank, write_bank("val.json", ["nan", "and"]))
    alphabet = data.data_spec("fit", TokenRequirements(max_text_length=5)).alphabet
    assert alphabet == list(" aceno")
    assert data.check_input("fit").count("(1 more are too long") == 2


def test_examples_hold_whole_words_and_only_their_text():
    data = served(max_length=260, max_text_length=9, augment=False)
    counts, alphabet = set(), data.data_spec("fit", TokenRequirements(None, 260, 9)).alphabet
    for rows, texts, _ in data.train_dataloader():
        for row, ids in zip(rows.numpy(), texts.tolist(), strict=True):
            words = text_of(ids, alphabet).split()
            assert [len(word) for word in tokens.decode_words(row)] == [len(item(word)["points"]) for word in words]
            assert tokens.END in row and len(row) <= 260
            counts.add(len(words))
    assert max(counts) < 5 and len(counts) > 1


def test_batches_are_alike_in_length():
    rows = torch.cat([rows.flatten() for rows, _, _ in served().train_dataloader()])
    assert (rows == tokens.PAD).float().mean() < 0.1


def test_validation_is_fixed_and_training_is_seeded_without_global_state():
    state = np.random.get_state()[1].copy(), torch.get_rng_state()
    assert_identical(list(served(seed=1).val_dataloader()), list(served(seed=2).val_dataloader()))
    first, again, other = (next(iter(served(seed=seed).train_dataloader()))[0] for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert np.array_equal(state[0], np.random.get_state()[1]) and torch.equal(state[1], torch.get_rng_state())


def test_the_words_of_an_example_share_their_augmentation():
    word = stroke(100)
    config = HandwritingDataConfig(
        shear=(-0.5, 0.5), stretch=(0.5, 2), downsample_mean=0.5, downsample_width=0.4, drop_probability=0
    )
    first, second = Augmentation(config)([word, word], np.random.default_rng(0))
    assert np.array_equal(first, second) and len(first) < 75 and not np.allclose(first[-1], word[-1])


def test_a_billion_examples_cost_nothing_up_front():
    loader = served(train_size=10**9).train_dataloader()
    assert len(loader) == 250_000_000 and len(next(iter(loader))[0]) == 4
