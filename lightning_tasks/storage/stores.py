"""Listing and reading the files of a folder, or of zip and tar archives without unpacking them.

Every listing of a user's data follows the same rules. Hidden files, system folders, run folders and the results that a
command has written are left out. Links are followed, and a folder that has several names is listed under the first.
"""

import lzma
import os
import tarfile
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from pathlib import Path

import numpy as np

from lightning_tasks.core.console import display_path
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.file_kinds import refuse_other_kind
from lightning_tasks.storage.results import names_of_results

MAX_FILE_BYTES = 500_000_000
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")
_DAMAGE = (
    OSError,
    EOFError,
    RuntimeError,
    ValueError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    tarfile.TarError,
)


class BadFile(InputError):
    """One file of a dataset cannot be used. The message gives its name and the reason."""


def extension_of(name: str) -> str:
    """Return a file name's extension in lower case, with its dot."""
    return name[name.rfind(".") :].lower()


def is_visible(name: str) -> bool:
    """Return False for the files and folders that an operating system or an editor leaves among the data."""
    return not name.startswith(".") and name not in _SYSTEM_FOLDERS


def sample_key(name: str) -> str:
    """Return a path up to the first dot of its last part. In WebDataset, neighbours with one key are one sample."""
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]


class Store(ABC):
    """A tree of files. A name is a path below ``path`` with slashes, and a folder's name is empty or ends with one."""

    path: Path

    @abstractmethod
    def entries(self, folder: str = "") -> tuple[list[str], list[str]]:
        """Return the sorted names of the folders and of the files that lie directly in a folder."""

    @abstractmethod
    def files(self, folder: str = "", extensions: Collection[str] | None = None) -> Iterator[str]:
        """Yield the files at any depth below a folder, in order and relative to it.

        Args:
            folder: The folder to list.
            extensions: List only files with one of these, given in lower case and with the dot.
        """

    @abstractmethod
    def size(self, name: str) -> int:
        """Return a file's size in bytes, or 0 if it is not there."""

    def read(self, name: str, max_bytes: int = MAX_FILE_BYTES) -> bytes:
        """Return a file's contents, or raise BadFile if it is unreadable or too large."""
        if self.size(name) > max_bytes:
            raise BadFile(f"{self.shown(name)}: is larger than the limit of {max_bytes:,} bytes")
        return self._read(name)

    def shown(self, name: str) -> str:
        """Return the path by which a message names a file."""
        return display_path(f"{self.path}/{name}")

    @abstractmethod
    def _read(self, name: str) -> bytes: ...


class Folder(Store):
    """A folder on disk, as it would be without the files and folders in ``ignored``.

    Listing raises InputError if a folder is missing or closed to the user.
    """

    def __init__(self, path: Path, ignored: Collection[Path] = ()) -> None:
        self.path, self._ignored = path, ignored
        self._listed: dict[str, tuple[list[str], list[str]]] = {}  # kept until ``files`` has passed the folder

    def entries(self, folder: str = "") -> tuple[list[str], list[str]]:
        if folder not in self._listed:
            folders, files = list[str](), list[str]()
            for entry in self.scan(folder):
                (folders if entry.is_dir() else files).append(entry.name)
            self._listed[folder] = sorted(folders), sorted(files)
        return self._listed[folder]

    def files(
        self,
        folder: str = "",
        extensions: Collection[str] | None = None,
        enters: Callable[[str], bool] = lambda name: True,
    ) -> Iterator[str]:
        """Yield the files below a folder, but none from a subfolder for whose name ``enters`` returns False."""
        seen = {(self.path / folder).resolve()}

        def walk(prefix: str) -> Iterator[str]:
            folders, files = self.entries(folder + prefix)
            del self._listed[folder + prefix]
            if prefix and "provenance.json" in files and "config.yaml" in files:  # a run folder
                return
            subfolders = set(folders)
            for name in sorted(folders + files):
                if name not in subfolders:
                    if extensions is None or extension_of(name) in extensions:
                        yield prefix + name
                    continue
                real = (self.path / folder / prefix / name).resolve()
                if real not in seen and enters(f"{folder}{prefix}{name}/"):
                    seen.add(real)
                    yield from walk(f"{prefix}{name}/")

        return walk("")

    def paths(self, extensions: Collection[str], recursive: bool = True) -> list[Path]:
        """Return the full paths of the files that have one of the extensions, in order."""
        return [self.path / name for name in self.files("", extensions, lambda name: recursive)]

    def scan(self, folder: str = "") -> Iterator[os.DirEntry[str]]:
        """Yield a folder's entries in any order, so that a search can stop early in a folder of millions."""
        path = self.path / folder
        ignored = {each.name for each in self._ignored if each.parent.resolve() == path.resolve()}
        try:
            ignored |= names_of_results(path)
            with os.scandir(path) as entries:
                yield from (entry for entry in entries if is_visible(entry.name) and entry.name not in ignored)
        except OSError as error:
            raise InputError(
                f"{path}: cannot be listed ({error.strerror}). Check the path and its permissions."
            ) from error

    def size(self, name: str) -> int:
        with suppress(OSError):
            return os.stat(f"{self.path}/{name}").st_size  # noqa: PTH116 - a Path costs more than this call
        return 0

    def _read(self, name: str) -> bytes:
        try:
            return (self.path / name).read_bytes()
        except OSError as error:
            raise BadFile(f"{self.shown(name)}: cannot be read ({error.strerror})") from error


class Archive(Store):
    """Zip files or uncompressed tar files, as one tree.

    If a name occurs in several of them, each archive's members lie in a folder that is named after it. The constructor
    raises BadFile if an archive is damaged, and InputError if it is a file of another kind.
    """

    def __init__(self, archives: Sequence[Path]) -> None:
        self.path, self.archives = archives[0] if len(archives) == 1 else archives[0].parent, list(archives)
        names, places = [], []
        for number, archive in enumerate(archives):
            for name, offset, size in _members(archive):
                if all(map(is_visible, (name := name.removeprefix("./")).split("/"))):
                    names.append(name)
                    places.append((number, offset, size))
        if len(archives) > 1 and len(set(names)) < len(names):
            names = [f"{archives[place[0]].name}/{name}" for name, place in zip(names, places, strict=True)]
        # These are arrays, since each forked worker would come to copy the pages of a list.
        encoded = np.array([os.fsencode(name) for name in names], bytes)
        order = encoded.argsort(kind="stable")
        self._names, self._places = encoded[order], np.array(places, np.int64).reshape(-1, 3)[order]

    def __contains__(self, name: str) -> bool:
        place = self._names.searchsorted(encoded := os.fsencode(name))
        return bool(place < len(self._names) and self._names[place] == encoded)

    def entries(self, folder: str = "") -> tuple[list[str], list[str]]:
        parts = [name.partition("/") for name in self.files(folder)]
        return sorted({top for top, slash, _ in parts if slash}), [top for top, slash, _ in parts if not slash]

    def files(self, folder: str = "", extensions: Collection[str] | None = None) -> Iterator[str]:
        """Yield the rest of each name that begins with ``folder``, which may be any prefix."""
        start, end = self._names.searchsorted([prefix := os.fsencode(folder), prefix + b"\xff\xff"])
        names = (os.fsdecode(name[len(prefix) :]) for name in self._names[start:end])
        return (name for name in names if extensions is None or extension_of(name) in extensions)

    def size(self, name: str) -> int:
        return self.locate(name)[2]

    def locate(self, name: str) -> tuple[Path, int, int]:
        """Return a member's archive, its offset in a tar file or its number in a zip file, and its size."""
        number, offset, size = self._places[self._names.searchsorted(os.fsencode(name))].tolist()
        return self.archives[number], offset, size

    def _read(self, name: str) -> bytes:
        archive, offset, size = self.locate(name)
        try:
            if _is_zip(archive):
                opened = _open_zip(archive, os.getpid(), archive.stat().st_mtime_ns)
                return opened.read(opened.filelist[offset])
            with archive.open("rb", buffering=0) as stream:
                stream.seek(offset)
                return stream.read(size)
        except (*_DAMAGE, IndexError) as error:
            raise BadFile(f"{self.shown(name)}: is damaged, or needs a password") from error


def _is_zip(archive: Path) -> bool:
    return extension_of(archive.name) == ".zip"


def _members(archive: Path) -> list[tuple[str, int, int]]:
    """Return the name, the offset or number, and the size of each file in an archive."""
    try:
        if not _is_zip(archive):
            return list(_tar_members(archive))
        members = enumerate(_open_zip(archive, os.getpid(), archive.stat().st_mtime_ns).filelist)
        return [(each.filename.replace("\\", "/"), n, each.file_size) for n, each in members if not each.is_dir()]
    except _DAMAGE as error:
        kind, expected = ("a zip file", "ZIP") if _is_zip(archive) else ("an uncompressed tar file", "TAR")
        refuse_other_kind(archive, "a zip file or an uncompressed tar file", expected=(expected,))
        raise BadFile(f"{archive}: is cut short, or not {kind}. Copy it again, or unpack it.") from error


def _tar_members(archive: Path) -> Iterator[tuple[str, int, int]]:
    """Yield a tar file's members. A sample whose key has come before gets a number after it, as in KEY~2.jpg."""
    seen: Counter[str] = Counter()
    with tarfile.open(archive, "r:") as opened:
        for key, neighbours in groupby((each for each in opened if each.isreg()), lambda each: sample_key(each.name)):
            members = list(neighbours)
            earlier, here = max(seen[member.name] for member in members), Counter[str]()
            for member in members:
                here[member.name] += 1
                seen[member.name] = number = earlier + here[member.name]
                name = member.name if number == 1 else f"{key}~{number}{member.name[len(key) :]}"
                yield name, member.offset_data, member.size


@lru_cache(32)
def _open_zip(archive: Path, process: int, changed_at: int) -> zipfile.ZipFile:
    """Open a zip file once in each process, since forked processes would share their position in it."""
    return zipfile.ZipFile(archive)
