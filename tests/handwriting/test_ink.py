from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_tasks import InputError
from lightning_tasks.datamodules.handwriting.files import read_bank, read_texts
from lightning_tasks.datamodules.handwriting.font import set_word
from lightning_tasks.datamodules.handwriting.strokes import strokes_of

TRUTH = '<annotation type="truth">{}</annotation>'


def inkml(body, name="ink.inkml"):
    Path(name).write_text(f'<ink xmlns="http://www.w3.org/2003/InkML">{body}</ink>', encoding="utf-8")
    return Path(name)


def strokes_in(path):
    """Each text's strokes, from its first point."""
    bank = read_bank(path, scale=1)
    found = zip(bank.texts, bank.words, strict=True)
    return {text: [(stroke - word[0, :2]).round(6).tolist() for stroke in strokes_of(word)] for text, word in found}


def test_inkml_gives_words_rather_than_their_lines_or_their_characters():
    channels = '<traceFormat><channel name="T"/><channel name="Y" orientation="-ve"/><channel name="X"/></traceFormat>'
    traces = (
        '<trace xml:id="a">0 0 0, 1 2 1</trace><trace id="b">2 0 4,3 1 5</trace><trace id="c">4 0 9, 5 -3 9</trace>'
    )
    letters = "".join(f'<traceGroup>{TRUTH.format(one)}<traceView traceDataRef="#{one}"/></traceGroup>' for one in "ab")
    air, word = '<trace type="penUp">0 7 7</trace>', '<annotation type="transcription">c&amp;</annotation>'
    words = f"<traceGroup>{TRUTH.format('ab')}{letters}{air}</traceGroup>"
    words += f'<traceView>{word}<traceView traceDataRef="c"/></traceView>'
    found = strokes_in(inkml(channels + TRUTH.format("ab c&amp;") + traces + words))
    assert found == {"ab": [[[0, 0], [1, -2]], [[4, 0], [5, -1]]], "c&": [[[0, 0], [0, 3]]]}


@given(st.lists(st.tuples(*[st.integers(-999, 999)] * 2), min_size=3, max_size=9))
def test_differences_read_like_plain_values(tmp_path_factory, points):
    points, path = np.array(points), tmp_path_factory.mktemp("ink") / "a.InkML"
    first, second = np.diff(points, axis=0)[0], np.diff(points, 2, axis=0)
    values = ["{} {}".format(*points[0]), "'{}'{}".format(*first), '"{}"{}'.format(*second[0])]
    values += ["{} {}".format(*pair).replace(" -", "-") for pair in second[1:]]
    assert strokes_in(inkml(f"{TRUTH.format('a')}<trace>{','.join(values)}</trace>", path)) == {
        "a": [(points - points[0]).tolist()]
    }


@pytest.mark.parametrize(
    ("trace", "points"),
    [
        ("0 0, #1A #2b, -#A 3", [[0, 0], [26, 43], [-10, 3]]),
        ("0 0, - 5 1, 2- 3", [[0, 0], [-5, 1], [2, -3]]),
        ("0 0, 1 2, * 3, 4*", [[0, 0], [1, 2], [1, 3], [4, 3]]),
        ("0 0, '1 '2, * *, \"1 \"0, **", [[0, 0], [1, 2], [2, 4], [4, 6], [7, 8]]),
    ],
)
def test_every_spelling_of_a_value(trace, points):
    assert strokes_in(inkml(f"{TRUTH.format('a')}<trace>{trace}</trace>")) == {"a": [points]}


def test_each_trace_is_read_by_the_format_of_its_context():
    xy, txy = ("".join(f'<channel name="{name}"/>' for name in names) for names in ("XY", "TXY"))
    body = f"""<definitions>
        <traceFormat xml:id="xy">{xy}</traceFormat><context xml:id="plain" traceFormatRef="#xy"/>
        <context xml:id="timed"><inkSource><traceFormat>{txy}</traceFormat></inkSource></context>
        <context xml:id="heir" contextRef="#timed"/>
    </definitions>
    <trace>0 0, 1 2</trace><trace contextRef="#timed">7 0 0, 8 1 2</trace>
    <traceGroup contextRef="#heir"><trace>7 0 0, 8 1 2</trace><trace contextRef="#plain">0 0, 1 2</trace></traceGroup>
    <context contextRef="#timed"/><trace>7 0 0, 8 1 2</trace><trace contextRef="#DefaultContext">0 0, 1 2</trace>"""
    assert strokes_in(inkml(TRUTH.format("a") + body)) == {"a": [[[0, 0], [1, 2]]] * 6}


@pytest.mark.parametrize(("truth", "texts"), [("$ne$", ["ne"]), ("$n^{e}$", ["n", "e"])])
def test_the_title_of_a_group_and_a_formulas_markup_are_no_text(truth, texts):
    traces = '<trace id="n">0 0, 1 2</trace><trace id="e">3 0, 4 1</trace>'
    symbols = "".join(f'<traceGroup>{TRUTH.format(one)}<traceView traceDataRef="{one}"/></traceGroup>' for one in "ne")
    body = f"{TRUTH.format(truth)}{traces}<traceGroup>{TRUTH.format('Segmentation')}{symbols}</traceGroup>"
    assert read_bank(inkml(body)).texts == texts


def iam(path, lines, has_texts):
    strokes = [stroke * 900 + [0, 700 * row] for row, line in enumerate(lines) for stroke in strokes_of(set_word(line))]
    points = ["".join(f'<Point x="{x:.0f}" y="{y:.0f}" time="0"/>' for x, y in stroke) for stroke in strokes]
    texts = "".join(f'<TextLine text="{line}"/>' for line in lines if has_texts).replace("'", "&amp;apos;")
    body = f"<Transcription>{texts}</Transcription>"
    body += f"<StrokeSet><Stroke>{'</Stroke><Stroke>'.join(points)}</Stroke></StrokeSet>"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        f'<?xml version="1.0" encoding="ISO-8859-1"?><WhiteboardCaptureSession>{body}</WhiteboardCaptureSession>'
    )
    return path


def test_iams_lines_with_their_texts_beside_them_read_like_its_whole_form():
    lines = ["it's", "Two", "fit"]
    for number, line in enumerate(lines, start=1):
        last = iam(Path(f"iam/lineStrokes/a01/a01-000/a01-000u-0{number}.xml"), [line], has_texts=False)
    Path("iam/writers.xml").write_text("<Writers/>")
    with pytest.raises(InputError, match=r"a01-000u-01\.xml: has no text.*ascii folder"):
        read_bank(Path("iam"))
    Path("iam/ascii/a01/a01-000").mkdir(parents=True)
    Path("iam/ascii/a01/a01-000/a01-000u.txt").write_text("OCR:\n\nother\n\nCSR:\n\n" + " \n".join(lines))
    assert strokes_in(Path("iam")) == strokes_in(iam(Path("strokesz.xml"), lines, has_texts=True))
    assert [len(strokes) for strokes in strokes_in(Path("iam")).values()] == [
        len(strokes_of(set_word(t))) for t in lines
    ]
    assert read_texts(last) == ["fit"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("<trace>1 2", "is not valid XML"),
        ("<trace>1 2</trace>", "does not say what was written"),
        (TRUTH, "item 1 .* has no points"),
        (TRUTH + "<trace>1 2, 3</trace>", "lacks X or Y in point 2"),
        (TRUTH + "<trace>1 2, 1e999 0</trace>", "as point 2. Give finite"),
        (TRUTH + '<traceView traceDataRef="absent"/>', "refers to 'absent', which it lacks"),
        (TRUTH + '<trace id="a">1 2</trace><traceView traceDataRef="a" to="1"/>', "is of a part of it"),
        (TRUTH + '<trace contextRef="#absent">1 2</trace>', "refers to '#absent'"),
        (TRUTH + "<trace>1 2; 3 4</trace>", "has ';' among its numbers"),
        ("<traceGroup>" * 2000 + "</traceGroup>" * 2000, "deeper than the limit"),
    ],
    ids=lambda value: value[-24:],
)
def test_bad_ink_is_named(body, message):
    with pytest.raises(InputError, match=rf"ink\.inkml: .*{message}"):
        read_bank(inkml(body))


def test_other_xml_is_refused_and_no_entity_is_fetched():
    Path("page.xml").write_text("<html/>")
    with pytest.raises(InputError, match="holds <html>, and no ink"):
        read_bank(Path("page.xml"))
    Path("secret").write_text("a")
    entity = '<!DOCTYPE ink [<!ENTITY x SYSTEM "secret">]>'
    Path("entity.xml").write_text(f"{entity}<ink>{TRUTH.format('&x;')}<trace>1 2</trace></ink>")
    with pytest.raises(InputError, match="not valid XML"):
        read_bank(Path("entity.xml"))


@pytest.mark.parametrize(("label", "text"), [(r"\alpha", "\u03b1"), (r"\sqrt", "√"), (r"\sin", "sin"), (r"\{", "{")])
def test_a_latex_command_is_its_character_and_json_hides_no_ink(label, text):
    Path("both").mkdir()
    inkml(f'<annotation type="truth">{label}</annotation><trace>0 0, 1 2</trace>', "both/a.inkml")
    Path("both/b.json").write_text('["word"]')
    assert read_texts(Path("both")) == ["word", text]
