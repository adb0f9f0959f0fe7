"""Listing and reading folders and archives."""

import shutil
from pathlib import Path

import pytest

from lightning_tasks.storage.results import writing_result
from lightning_tasks.storage.stores import Archive, BadFile, Folder

LISTED = ["a/1.TXT", "a/b/2.txt", "c.json"]


@pytest.fixture
def tree():
    for name in (*LISTED, ".hidden/3.txt", "a/._1.txt", "__MACOSX/4.txt"):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_text(name)
    return Path("set")


@pytest.mark.parametrize("kind", [None, "zip", "tar"])
def test_folders_and_archives_list_alike(tree, kind):
    store = Folder(tree) if kind is None else Archive([Path(shutil.make_archive("set", kind, tree))])
    assert list(store.files()) == LISTED and store.entries() == (["a"], ["c.json"])
    assert list(store.files("a/", [".txt"])) == ["1.TXT", "b/2.txt"]
    assert store.read("c.json") == b"c.json"
    with pytest.raises(BadFile, match="larger than the limit"):
        store.read("c.json", max_bytes=3)


def test_a_linked_folder_is_listed_once(tree):
    Path("other").mkdir(), Path("other/5.txt").touch()
    for link, target in {"a/up": tree, "again": tree / "a", "more": Path("other")}.items():
        (tree / link).symlink_to(target.absolute())
    assert list(Folder(tree).files()) == [*LISTED, "more/5.txt"]


def test_runs_results_and_ignored_paths_are_left_out(tree):
    (tree / "run").mkdir(), (tree / "run/provenance.json").touch(), (tree / "run/config.yaml").touch()
    with writing_result(tree / "predictions.json") as path:
        path.write_text("[]")
    assert list(Folder(tree, ignored=[tree / "a/b"]).files()) == ["a/1.TXT", "c.json"]
    assert Folder(tree).paths([".json", ".txt"], recursive=False) == [tree / "c.json"]
