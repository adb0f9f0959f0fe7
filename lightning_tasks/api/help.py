"""The help for every setting, taken from the classes' signatures and docstrings."""

from collections.abc import Sequence

from lightning_tasks.api.classes import BASE_CLASSES, find_class
from lightning_tasks.api.options import NULL, SECTION_ON, SECTIONS, Option
from lightning_tasks.api.section import add_section, new_parser


def settings_help(options: Sequence[Option]) -> str:
    """The model's and the data's settings are there once the options name their classes."""
    classes = {name: BASE_CLASSES[name] for name in SECTIONS if name not in ("model", "data")}
    for option in options:
        names_class = option.key.removesuffix(".class_path") in ("model", "data")
        if names_class and option.text not in (NULL, SECTION_ON):
            classes[option.section] = find_class(option)
    parser = new_parser()
    parser.usage, parser.description = "", None
    for name in sorted(classes, key=lambda name: (name == "trainer", SECTIONS.index(name))):
        add_section(parser, name, classes[name])
    text = parser.format_help().removeprefix("usage:").strip()
    return text if "model" in classes else f"{text}\n\nAdd --config go.yaml to see the model's and the data's settings."
