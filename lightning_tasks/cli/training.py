"""The commands that take a config, such as ``fit``: their flags, their help, and the settings among them."""

import shlex
from argparse import SUPPRESS
from typing import Any

from lightning_tasks.api.identity import chosen_url, folder_for
from lightning_tasks.core.config import PREDICT_SHORTCUT, SHORTCUT, task_configs
from lightning_tasks.core.console import aside
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.local_copies import NothingThere, readable
from lightning_tasks.settings.flags import Flags, path, whole_number
from lightning_tasks.settings.help import Row, common_settings, help_on, table
from lightning_tasks.settings.options import PLAIN_KEYS, ConfigSources
from lightning_tasks.settings.search import typed_spaces
from lightning_tasks.settings.settings import Settings
from lightning_tasks.storage.run_folder import RunFolder

_EVALUATING = ("validate", "test", "predict", "export")
_TRAINING = ("fit", "tune")
_ALL = (*_TRAINING, *_EVALUATING)
_ABOUT_SEARCH = "A setting and its space, such as 1e-4..1e-1:log, 1..8 or a,b,c. Repeat it for each setting."
_PLACEHOLDERS = {"search": " KEY=SPACE", "trials": " N"}
# For each flag: the commands that take it, its kind, its help, and what else argparse is told.
_FLAGS: dict[str, tuple[tuple[str, ...], Any, str, dict[str, Any]]] = {
    "config": (_ALL, path, "A YAML file or a preset. Of several, later ones win.", {"short": "c", "action": "append"}),
    "from": (_EVALUATING, path, "A checkpoint, or a run folder for its best checkpoint. Either may be a URL.", {}),
    "weights": (_ALL, str, "Which weights to take: auto, live or averaged.", {"choices": ["auto", "live", "averaged"]}),
    "out": (("predict", "export"), path, "The file to write. By default it lies in the run folder.", {}),
    "search": (("tune",), str, _ABOUT_SEARCH, {"action": "append"}),
    "trials": (("tune",), whole_number, "The most trials in the study.", {}),
    "fresh": (_TRAINING, bool, "Move the old run aside and start over, instead of resuming it.", {}),
    "print_config": (_ALL, bool, "Print all settings as they would be used, and stop.", {}),
}
_COMMON_KEYS: list[Row] = [
    ("--name NAME", "Use the folder runs/NAME."),
    ("--length X", "Scale the run with its stages and schedules: 0.25 for a quarter, or 2 for twice as long."),
    ("--device DEVICE", "Run on cpu, cuda, cuda:N or mps. The default is the best there is."),
]
_OTHER_KEYS: list[Row] = [
    ("--time_limit TIME", "Save and exit with status 0 after this long: seconds, 90m, 12h or HH:MM:SS."),
    ("--folds K", "Cross-validate over K folds of the data, and then train on all of it."),
    ("--total_batch_size N", "The samples in an optimiser step, on any number of devices."),
    (
        "--model CLASS",
        "Your own LightningModule, as module.Class. Likewise --data, --optimizer and --lr_scheduler.",
    ),
    ("--compile true", "Compile the training step of your own module. For a built-in task it is --model.compile."),
    ("--seed_everything N", "The seed of the run. The default is 0."),
    ("--ckpt_path FILE", "Resume from this checkpoint, or evaluate it. It may also be last or best."),
    ("--stages LIST", "The stages as YAML, or the names of those of the config's stages to run, or null for none."),
    ("--logger wandb|mlflow", "Also log to Weights & Biases or to MLflow. --help logger has the settings."),
    ("--SECTION.KEY VALUE", "Any setting of a section. --SECTION null switches a callback off."),
]


def run(command: str, args: list[str]) -> None:
    """Read and check the configs, and only then pay for importing torch."""
    flags, overrides = _flags(command), list[tuple[str, str]]()
    given = vars(flags.read(args, overrides))
    spaces = typed_spaces(given.get("search") or [])  # first, as a space without its = would be a stray word
    if (words := given["words"]) and not given["help"]:
        word = words[0]
        raise InputError(
            f"{word}: is not an option. Write each as --key VALUE, and a config as --config {shlex.quote(word)}"
        )
    if command in _TRAINING and given["weights"]:
        overrides.append(("model.init_weights", given["weights"]))
    overrides += [(f"model.{name}", given[name]) for name in _shortcuts(command) if given[name] is not None]
    sources = ConfigSources.of(given["config"] or [], overrides, "fit" if command in _TRAINING else command)
    source = given.get("from")
    if given["help"]:
        print(_help(command, sources, words[0] if words else None))
        return
    if not sources.options and source is None:
        also = "" if command in _TRAINING else ", or a run as --from"
        raise InputError(f"{command} needs a config. Give one as in --config go.yaml{also}.")
    with aside():
        settings = Settings(sources.options) if source is None else None  # so that a mistake is reported at once
    weights: Any = given["weights"] or "auto"
    if given["print_config"]:
        with aside():
            settings = _as_used(sources, settings, source, given.get("fresh", False) or command == "tune")
        print(settings.as_yaml(), end="")
    elif command == "fit":
        from lightning_tasks.api.fitting import fit_from

        fit_from(sources, given["fresh"], ["lightning-tasks", command, *args])
    elif command == "tune":
        from lightning_tasks.api.tuning.study import run_study

        run_study(sources, spaces, given["trials"], given["fresh"], ["lightning-tasks", command, *args])
    elif command == "predict":
        from lightning_tasks.api.evaluation import predict_from

        predict_from(sources, source, weights, given["out"])
    elif command == "export":
        from lightning_tasks.api.exporting import export_from

        export_from(sources, source, weights, given["out"])
    else:
        from lightning_tasks.api.evaluation import evaluate

        evaluate(command, sources, source, weights)


def _as_used(sources: ConfigSources, settings: Settings | None, source: str | None, fresh: bool) -> Settings:
    """Add what a checkpoint brings to the settings. Reading one imports torch, so it is done only if it matters."""
    if settings is None:
        from lightning_tasks.api.loaded_model import settings_with

        return settings_with(sources, source)[0]
    if sources.command != "fit" or fresh:
        return settings
    folder = RunFolder(folder_for(sources, settings))
    if url := chosen_url(settings):
        try:
            folder = RunFolder(readable(url))
        except NothingThere:
            return settings
    if settings.ckpt_path is None and (not folder.path.exists() or folder.has_config(settings.as_yaml())):
        return settings
    from lightning_tasks.api.stored_settings import with_stored_settings

    return with_stored_settings(settings, folder)


def _help(command: str, sources: ConfigSources, topic: str | None) -> str:
    if topic in PLAIN_KEYS and (rows := [row for row in (*_COMMON_KEYS, *_OTHER_KEYS) if f"--{topic} " in row[0]]):
        return table(rows)
    if topic not in (None, "all"):
        return help_on(str(topic), sources.options)
    source = "--config FILE" if command in _TRAINING else "(--from RUN | --config FILE)"
    source += " (--time_limit TIME | --trials N)" if command == "tune" else ""
    usage = f"usage: lightning-tasks {command} {source} [--section.key VALUE ...]"
    flags: list[Row] = [
        (f"--{name}{_PLACEHOLDERS.get(name, _placeholder(kind))}", about)
        for name, (used, kind, about, _) in _FLAGS.items()
        if command in used
    ]
    other_keys = _OTHER_KEYS
    if command == "tune":
        flags.insert(1, ("--time_limit TIME", "The time for the whole study: seconds, 90m, 12h or HH:MM:SS."))
        other_keys = [row for row in _OTHER_KEYS if not row[0].startswith(("--time_limit", "--ckpt_path"))]
    flags += [
        (f"--{name.replace('_', '-')} {'LIST' if command == 'test' else 'N'}", about)
        for name, about in _shortcuts(command).items()
    ]
    if topic == "all":
        return f"{usage}\n\n{table([*flags, *_COMMON_KEYS, *other_keys])}\n\n{help_on(topic, sources.options)}"
    more = "The rest is in --help model, --help data, --help trainer and --help all."
    if not sources.options:
        more = "Add --config go.yaml to see its settings. `lightning-tasks presets` lists the presets."
        return f"{usage}\n\n{table([*flags, *_COMMON_KEYS, *other_keys])}\n\n{more}"
    if command == "tune" and sources.search:
        spaces = " ".join(f"{option.key}={option.text}" for option in sources.search)
        more = f"Without --search, it searches {spaces}.\n{more}"
    flags = [
        row
        for row in flags
        if not row[0].startswith("--config") and (command not in _TRAINING or "weights" not in row[0])
    ]
    return f"{usage}\n\n{table([*common_settings(sources.options), *_COMMON_KEYS, *flags])}\n\n{more}"


def _placeholder(kind: Any) -> str:
    return {bool: "", path: " PATH"}.get(kind, " WHICH")


def _shortcuts(command: str) -> dict[str, str]:
    """Return the help of each task's setting that the command also takes as a flag without a section."""
    if (role := {"test": SHORTCUT, "predict": PREDICT_SHORTCUT}.get(command)) is None:
        return {}
    return {name: config.help(name).replace("``", "") for config in task_configs() for name in config.with_role(role)}


def _flags(command: str) -> Flags:
    flags = Flags(command, None, own_help=True)
    flags.add_argument("words", nargs="*", help=SUPPRESS)
    for name, (commands, kind, about, settings) in _FLAGS.items():
        if command in commands:
            flags.flag(name, kind, about, **settings)
        else:
            flags.refused[name] = f"is not an option of {command}, only of {', '.join(commands)}."
    if "from" in flags.refused:
        flags.refused["from"] += " To start from a checkpoint, use --model.init_from or --ckpt_path."
    for name, about in _shortcuts(command).items():
        flags.flag(name.replace("_", "-"), str, about)
    return flags
