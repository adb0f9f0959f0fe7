"""WebDataset's tar shards, in which each image has its label in a file beside it."""

import json
from collections.abc import Sequence
from typing import Any

from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.datamodules.vision.formats.folders import StoredImages, below_common_folder
from lightning_tasks.datamodules.vision.labels import ColumnChoice, labels_in, text_of
from lightning_tasks.storage.stores import Archive, sample_key

_SIDECARS = (".cls", ".json")


def by_sidecars(
    store: Archive, folder: str, paths: list[str], choice: ColumnChoice, names: Sequence[str] | None
) -> StoredImages:
    """Return the images of WebDataset's samples, where KEY.jpg has its label in KEY.cls or KEY.json.

    All that follows the first dot is the name of a field, so KEY.input.jpg and KEY.output.cls are one sample too.
    """
    extension = sidecar_of(store, folder + paths[0]) or _SIDECARS[0]
    by_label_file: dict[str, list[str]] = {}
    for image in paths:
        by_label_file.setdefault(_label_file(store, folder + image, extension, choice), []).append(image)
    samples = sorted((_image_field(store, folder, images, choice), name) for name, images in by_label_file.items())
    rows: list[dict[str, Any]] = []
    for _, name in samples:
        try:
            text = store.read(name).decode()
            cells = {"label": text} if extension == ".cls" else json.loads(text)
            flat = {key: cell for key, cell in cells.items() if not isinstance(cell, dict)}
            rows.append(flat | {key: tuple(map(text_of, cell)) for key, cell in flat.items() if isinstance(cell, list)})
        except (ValueError, AttributeError, RecursionError) as error:
            raise InputError(f"{store.shown(name)}: holds no label. Write it again.") from error
    columns = {key: [row.get(key) for row in rows] for key in rows[0]}
    if extension == ".cls":  # label_column has chosen among the files
        choice = ColumnChoice(choice.config.changed(label_column=None))
    labels = labels_in(columns, choice, store.shown(folder), names)
    return below_common_folder(store, folder, [image for image, _ in samples], labels)


def sidecar_of(store: Archive, image: str) -> str | None:
    """Return the extension of the file that holds an image's label, or None if there is none."""
    return next((extension for extension in _SIDECARS if _label_files(store, image, extension)), None)


def _label_files(store: Archive, image: str, extension: str) -> list[str]:
    key = sample_key(image)
    for stem in (image.rpartition(".")[0], key):
        if stem + extension in store:
            return [stem + extension]
    return [f"{key}.{field}" for field in store.files(f"{key}.") if field.endswith(extension) and "/" not in field]


def _label_file(store: Archive, image: str, extension: str, choice: ColumnChoice) -> str:
    if not (files := _label_files(store, image, extension)):
        raise InputError(f"{store.shown(image)}: has no {extension} file beside it. Give each image one.")
    if extension == ".cls" and choice.config.label_column is not None:
        fields = list(store.files(key := f"{sample_key(image)}."))
        return key + choice.named("label_column", fields, store.shown(key[:-1]))[0]
    if len(files) > 1:
        both = " and ".join(name[len(sample_key(name)) + 1 :] for name in files[:2])
        raise SettingError("label_column", f"{store.shown(sample_key(image))} has the fields {both}. Name one.")
    return files[0]


def _image_field(store: Archive, folder: str, images: list[str], choice: ColumnChoice) -> str:
    """Return which of a sample's images is classified. By default it is KEY.jpg, and not KEY.mask.png."""
    if len(images) == 1 and choice.config.id_column is None:
        return images[0]
    key = sample_key(images[0])
    fields, sample = [name[len(key) + 1 :] for name in images], store.shown(folder + key)
    chosen = choice.named("id_column", fields, sample) or [field for field in fields if "." not in field]
    if len(chosen) != 1:
        raise SettingError(
            "id_column", f"{sample} has the images {' and '.join(fields[:4])}. Name the one to classify."
        )
    return f"{key}.{chosen[0]}"
