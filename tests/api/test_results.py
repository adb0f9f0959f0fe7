"""No command writes over a file that it did not make, or loses an earlier result."""

from pathlib import Path

import pytest

from benchmarks.short_runs.inputs import SAMPLE_FILES
from lightning_tasks import InputError
from lightning_tasks.core.files import read_text
from lightning_tasks.storage.results import writing_result, writing_results
from tests.support import quick_go


def write(folder, files, names=("*.txt",), **options):
    with writing_results(Path(folder), names, **options) as staging:
        for name, text in files.items():
            (staging / name).write_text(text)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in Path(folder).rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("names", [(), ("*",)])
def test_an_earlier_result_is_kept_whole_unless_it_is_the_same(names):
    for files in ({"a.txt": "1", "b.txt": "2"}, {"a.txt": "1", "b.txt": "2"}, {"a.txt": "3"}):
        write("out", files, names)
    assert contents("out") == {"a.txt": "3", "earlier-results/1/a.txt": "1", "earlier-results/1/b.txt": "2"}


@pytest.mark.parametrize("names", [(), ("*.txt",)], ids=["found late", "found first"])
def test_a_users_file_and_an_edited_result_are_never_replaced(names):
    write("out", {"a.txt": "ours"}, names)
    for name in ("a.txt", "b.txt"):
        Path("out", name).write_text("theirs")
        with pytest.raises(InputError, match=r"--out: would overwrite out/.\.txt"):
            write("out", {name: "new"}, names)
    assert contents("out") == {"a.txt": "theirs", "b.txt": "theirs"}
    write("out", {"a.txt": "new"}, names, in_run=True)
    assert contents("out")["earlier-results/1/a.txt"] == "theirs"


def test_a_view_replaces_only_an_earlier_view_of_the_same_files():
    for text, runs in (("1", "a"), ("2", "a"), ("3", "b")):
        write(".", {"a.txt": text}, view_of=runs)
    assert contents(".") == {"a.txt": "3", "earlier-results/1/a.txt": "2"}


def test_a_failure_leaves_the_earlier_result_and_an_empty_file_is_no_loss():
    Path("a.txt").touch()
    write(".", {"a.txt": "first"})
    with pytest.raises(ZeroDivisionError), writing_result(Path("a.txt")) as staged:
        staged.write_text("half")
        raise ZeroDivisionError
    assert contents(".") == {"a.txt": "first"}


@pytest.mark.slow
def test_every_shared_command_is_guarded_and_fresh_moves_all_results(command):
    command("fit", *quick_go("--name=a", "--model.kind=b2c16", steps=1))
    for arguments in (
        ["predict", "--from=runs/a", "--out", "mine.npz"],
        ["export", "--from=runs/a", "--out", "mine.safetensors"],
        ["report", "runs/a", "--out", "mine.csv"],
        ["go", "export", "runs/a", "mine.bin.gz"],
        ["go", "convert", "runs/a", "mine.ckpt"],
    ):
        Path(arguments[-1]).write_text("precious")
        assert "would overwrite" in command(*arguments, expect=2).err
        assert Path(arguments[-1]).read_text() == "precious"
    for file in SAMPLE_FILES[:2]:
        command("predict", "--from=runs/a", f"--data.path={file}")
    command("report", "runs/a", "--out=runs/a/table.csv")
    before = {path.name for path in Path("runs/a").iterdir()} - {".lock"}
    command("fit", *quick_go("--name=a", "--fresh", steps=1))
    assert {"earlier-results", "table.csv"} < before == {path.name for path in Path("runs/a.old-1").iterdir()}


@pytest.mark.parametrize(
    ("kind", "raw"),
    [
        ("JPEG", b"\xff\xd8\xff\xe0\0\x10JFIF\0"),
        ("PDF", b"%PDF-1.7\n"),
        ("GRIB", b"GRIB\0\0\0\2"),
        ("ZIP", b"PK\3\4\0"),
    ],
)
def test_a_file_of_another_kind_is_named_beside_what_is_read(command, kind, raw):
    Path("a.npz").write_bytes(raw)
    with pytest.raises(InputError, match=rf"is in the {kind} format, which is not read here\. Give a table\."):
        read_text(Path("a.npz"), 100, "a table")
    assert f"in the {kind} format" in command("fit", "--config=a.npz", expect=2).err
    if kind != "ZIP":
        assert f"in the {kind} format" in command("validate", "--from=a.npz", expect=2).err
        assert f"in the {kind} format" in command("fit", "--config=go.yaml", "--data.path=a.npz", expect=2).err
