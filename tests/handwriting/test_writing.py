import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lightning_tasks import HandwritingTask, InputError
from lightning_tasks.datamodules.handwriting.font import set_word
from lightning_tasks.datamodules.handwriting.tokens import END, OPENING, WORD
from lightning_tasks.handwriting.config import PAGE_SIZES, Paper, Style
from lightning_tasks.handwriting.drawing import Page
from lightning_tasks.handwriting.layout import curves_of
from lightning_tasks.handwriting.sampling import Draws, Grammar, sample
from lightning_tasks.handwriting.writer import Word, Writer
from tests.handwriting.support import quick_handwriting
from tests.lorenz.support import quick_lorenz

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def task():
    """Untrained, so that only the sampler keeps its tokens in order, and eager to end a word."""
    torch.manual_seed(0)
    small = {"num_layers": 1, "width": 16, "max_length": 120, "max_text_length": 12}
    task = HandwritingTask(**small, words_per_example=2, monotonic=False, reader=False)
    task.network.transformer.ln_f.bias.data[0] = 5
    task.network.lm_head.weight.data[:, 0] = torch.zeros(525).index_fill(0, torch.tensor([END, WORD]), 0.5)
    return task


def font_page(text, **paper):
    return Page([[Word(word, set_word(word)) for word in line.split()] for line in text.split("\n")], Paper(**paper))


def test_only_well_formed_pairs_are_sampled_and_nothing_after_the_end(task):
    words, draws = torch.tensor([1, 2, 3] * 10), Draws(torch.rand(30, 120), torch.ones(30))
    rows = sample(task.network, torch.tensor([OPENING] * 30), torch.ones(30, 12).long(), 120, draws, Grammar(words))
    kinds = np.array([*"r" * 302, *"a" * 220, *"PEW"])
    ended = [(count, "".join(kinds[row])) for count, row in zip(words.tolist(), rows, strict=True) if END in row]
    assert len(ended) > 20 and all(re.fullmatch(f"((ar)+WW){{{count - 1}}}(ar)+EP*", row) for count, row in ended)


def test_draws_follow_temperature_and_top_k():
    logits, uniforms = torch.tensor([1.0, 2, 3, *[0] * 522]).log().expand(6000, -1), torch.linspace(0, 0.9999, 6000)

    def shares(temperature, top_k=None):
        chosen = Draws(uniforms[:, None], torch.full((6000,), temperature), top_k).choose(logits, 0)
        return pytest.approx((chosen.bincount(minlength=3) / 6000).tolist(), abs=1e-3)

    assert shares(1.0) == [1 / 6, 2 / 6, 3 / 6] and shares(0.5) == [1 / 14, 4 / 14, 9 / 14]
    assert shares(1.0, top_k=2) == [0, 0.4, 0.6] and shares(0.0) == [0, 0, 1]


def test_a_seed_repeats_and_redo_changes_only_its_words(task):
    def differing(first, second):
        pairs = zip(first.words, second.words, strict=True)
        return [number for number, (a, b) in enumerate(pairs) if not np.array_equal(a.points, b.points)]

    text = "one two three four five"
    page = task.write(text, seed=3)
    assert differing(page, task.write(text, seed=3)) == [] and len(differing(page, task.write(text, seed=4))) == 5
    assert differing(page, redone := task.write(text, [0, 3], seed=3)) == [0, 3]
    assert differing(redone, task.write(text, [0, 3, 3], seed=3)) == [3]


def test_no_word_is_lost_however_long_the_text(task):
    words = [
        "incomprehensibilities",
        *["a", "text", "far", "beyond", "the", "twelve", "characters", "that", "the", "model", "takes"],
    ] * 5
    page = task.write(" ".join(words), temperature=1)
    assert [word.text for word in page.words] == words
    assert all(len(word.points) or number in page.unfinished for number, word in enumerate(page.words))


@pytest.mark.parametrize("text", ["wellknown", "well-known", "1234567890"])
def test_the_parts_of_a_long_word_meet_as_in_the_font(task, monkeypatch, text):
    task.spec = task.spec.changed(longest_word=5)
    monkeypatch.setattr(
        Writer, "write_rows", lambda _, rows, *a, **k: [[Word(p, set_word(p)) for p in row.parts] for row in rows]
    )
    points = task.writer.write([[text]], Style())[0][0].points
    assert np.ptp(points[:, 0]) == pytest.approx(np.ptp(set_word(text)[:, 0]), abs=0.07)


def test_unknown_characters_are_listed(task):
    with pytest.raises(InputError, match=r"never saw \(- é\)"):
        task.write("well-known café")
    assert task.write("it\u2019s \u201cso\u201d").text == 'it\'s "so"'
    with pytest.raises(InputError, match="Did you mean temperature"):
        task.write("a", temprature=1)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"candidates": 3}, "candidates"),
        ({"greedy": True, "top_k": 3}, "top_k"),
        ({"greedy": True, "temperature": 1}, "temperature"),
        ({"page": "a4", "width": 90}, "width"),
    ],
)
def test_an_option_without_effect_is_refused(task, options, name):
    with pytest.raises(InputError, match=f"{name}: has no effect"):
        task.write("a", **options)


@given(st.lists(st.text("afgWm(", min_size=1, max_size=5), min_size=1, max_size=25), st.floats(45, 200))
def test_lines_wrap_before_they_overflow_and_words_keep_their_shape(words, width):
    page = font_page(" ".join(words), width=width, margin=0)
    assert page.width <= width + 1e-6
    boxes = [np.vstack([curve[::3] for curve in curves]) for curves in page.strokes]
    for box, text in zip(boxes, words, strict=True):
        assert np.ptp(box, axis=0) == pytest.approx(np.ptp(set_word(text)[:, :2], axis=0) * 12 / 0.55)
    for left, right in zip(boxes, boxes[1:], strict=False):  # noqa: RUF007
        assert right[:, 0].min() > left[:, 0].max() or right[:, 0].min() == pytest.approx(0, abs=1e-6)


@given(
    st.lists(st.text("afgW \n", min_size=1, max_size=5), max_size=90),
    st.sampled_from(list(PAGE_SIZES)),
    st.floats(0, 30),
)
def test_sheets_hold_every_word_within_their_margins(words, size, margin):
    page = font_page(" ".join(["a", *words]), page=size, margin=margin, numbers=True)
    assert (page.width, page.height) == PAGE_SIZES[size]
    assert [number for sheet in page.sheets for number in sheet] == list(range(len(page.words)))
    points = np.vstack([curve[::3] for curves in page.strokes for curve in curves])
    assert points.min() > margin - 1e-6 and (points < np.array(PAGE_SIZES[size]) - margin + 1e-6).all()
    for sheet, numbers in enumerate(page.sheets):
        assert [int(text.text) for text in ElementTree.fromstring(page.svg(sheet)).iter(f"{SVG}text")] == list(numbers)


def test_further_sheets_are_pages_of_a_pdf_or_files_of_their_own():
    page = font_page("fig\n" * 24, page="a4", margin=20)
    assert list(map(len, page.sheets)) == [21, 3]  # 20 steps of 12 mm and the 10 mm of a line's ink fill 257 mm
    boxes = re.findall(rb"/MediaBox \[ 0 0 ([\d.]+) ([\d.]+) \]", page.save("a.PDF").read_bytes())
    np.testing.assert_allclose(np.array(boxes, float) / 72 * 25.4, [[210, 297]] * 2)
    page.save("a.svg"), page.save("a.png", dpi=25.4)
    assert Image.open("a-2.png").size == (210, 297) and 'width="210.00mm"' in Path("a-2.svg").read_text()


def test_curves_are_smooth_and_pass_through_the_points():
    angles = np.linspace(0, 3, 9)
    (curve,) = curves_of(np.column_stack([np.cos(angles), np.sin(angles), np.ones(9)]))
    np.testing.assert_allclose(curve[::3, 0], np.cos(angles))
    arriving, leaving = curve[3:-1:3] - curve[2:-2:3], curve[4::3] - curve[3:-1:3]
    np.testing.assert_allclose(arriving, leaving, atol=1e-9)


def test_the_svg_suits_a_plotter_and_keeps_text_as_text():
    page = font_page("i <b>&\n\nx", caption=True, numbers=True)
    root = ElementTree.fromstring(page.svg())
    assert root.get("viewBox") == f"0 0 {root.get('width').removesuffix('mm')} {root.get('height').removesuffix('mm')}"
    assert root.find(f"{SVG}title").text == "i <b>&\n\nx" and root.find(f"{SVG}g").get("fill") == "none"
    paths = [path.get("d") for path in root.iter(f"{SVG}path")]
    assert len(paths) == sum((word.points[:, 2] == 0).sum() for word in page.words)
    assert all(re.fullmatch(r"M[\d.,]+ C[\d., ]+", path) for path in paths)


def test_the_command(command):
    command("fit", *quick_handwriting("--name=a"))
    write = ("handwriting", "write", "--from=runs/a")
    assert "Wrote page.svg: 3 words" in command(*write, "one can\nace", "--top-k=5", "--redo=1").out
    Path("my text.txt").write_bytes("one can\r\nace\r\n".encode("utf-16"))
    command(*write, "--file=my text.txt", "--top_k=5", "--redo=1", "--out=new folder/Page.SVG")
    assert Path("new folder/Page.SVG").read_text() == Path("page.svg").read_text()
    command(*write, "one", "--out=page.png", "--greedy", "--numbers", "--layout=original")
    assert np.asarray(Image.open("page.png").convert("L")).min() < 100

    said = command(*write, "one\n" * 4, "--page=A5", "--line-spacing=8", "--candidates=1", "--out=a.svg").out
    assert "Wrote a.svg to a-2.svg: 4 words on 2 sheets of 148 x 210 mm" in said

    command("fit", *quick_lorenz("--name=other"))
    before = Path("page.svg").read_text()
    command(*write, "ace", "--out=new folder/Page.SVG")
    assert Path("new folder/earlier-results/1/Page.SVG").read_text() == before
    command(*write, "one", "--out=a.svg")
    assert not Path("a-2.svg").exists() and Path("earlier-results/1/a-2.svg").exists()
    Path("mine.svg").write_text("<svg/>")
    for options, message in [
        ([], "give either a text"),
        ([" "], "text: is empty"),
        (["--", "-one"], "never saw (-)"),
        (["--file=absent.txt"], "absent.txt"),
        (["one", "--redo=1"], "--redo: there is no word 1"),
        (["one", "--out=page.doc"], "--out: got 'page.doc'"),
        (["one", "--out=mine.svg"], "would overwrite mine.svg"),
        (["one", "--dpi=90"], "--dpi: has no effect"),
        (["one", "--words-at-once=3"], "--words-at-once: has no effect"),
        (["one", "--data.spacing=0.5"], "data.spacing: has no effect"),
        (["one", "--page=a0"], "--page"),
        (["one", "--page=a5", "--caption"], "--page: has room neither"),
        (["one", "--page=a5", "--margin=80"], "--size: a word does not fit"),
        (["one", '--color=red" onload="x'], "--color: got"),
        (["one", "--temperature=-1"], "--temperature"),
        (["one", "--device=abacus"], "--device"),
        (["one", "--from=runs/other"], "is a run of LorenzTask"),
        (["one " * 30_000], "limit of 100,000 characters"),
    ]:
        assert message in command(*write, *options, expect=2).err
    assert Path("page.svg").read_text() == before
