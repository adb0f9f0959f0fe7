"""``fit``, ``validate``, ``test``, ``predict`` and ``export``: their flags, and the settings among them."""

from dataclasses import dataclass, field
from typing import Any

from lightning_tasks.core import checks
from lightning_tasks.core.console import aside
from lightning_tasks.core.errors import InputError, suggest
from lightning_tasks.settings.options import PLAIN_KEYS, SECTIONS, Request

_SWITCHES = ("help", "fresh", "print_config")
_SHORT = {"-c": "--config", "-h": "--help"}
_EVALUATING = ("validate", "test", "predict", "export")
# For each flag: its value's name, the commands that take it, and its help.
_FLAGS: dict[str, tuple[str, tuple[str, ...], str]] = {
    "config": ("FILE", ("fit", *_EVALUATING), "a YAML file, else a preset; give several and later ones win"),
    "from": ("RUN", _EVALUATING, "a run folder (its best checkpoint, else its last) or a checkpoint"),
    "weights": ("WHICH", ("fit", *_EVALUATING), "auto, live or averaged: which of a checkpoint's weights to take"),
    "out": ("PATH", ("predict", "export"), "the file to write; default: in the run folder"),
    "fresh": ("", ("fit",), "move the old run aside and start over"),
    "print_config": ("", ("fit", *_EVALUATING), "print all settings and stop"),
    "help": ("", ("fit", *_EVALUATING), "print this; after --config, with that workload's settings"),
}
_PLAIN_HELP = {
    "name NAME": "use the folder runs/NAME",
    "time_limit TIME": "save and exit 0 after this long: seconds, 90m, 12h or HH:MM:SS",
    "seed_everything N": "the seed; default: 0",
    "ckpt_path FILE": "go on from, or evaluate, this checkpoint; also last or best",
    "stages LIST": "stages as YAML, or the names of those of the config's to run, or null for none",
    "logger wandb": "also log to Weights & Biases; --logger.offline true needs no account",
    "SECTION.KEY VALUE": "a setting from the sections below; --SECTION null switches a callback off",
}


@dataclass
class _Arguments:
    configs: list[str] = field(default_factory=list)
    flags: dict[str, Any] = field(default_factory=dict)
    overrides: list[tuple[str, str]] = field(default_factory=list)


def run(command: str, args: list[str]) -> None:
    """Read the configs, and only then pay for importing torch."""
    arguments = _parse(command, args)
    flags = arguments.flags
    weights: Any = checks.choice("--weights", flags.get("weights", "auto"), ("auto", "live", "averaged"))
    if command == "fit" and "weights" in flags:
        arguments.overrides.append(("model.init_weights", weights))
    request = Request.of(arguments.configs, arguments.overrides)
    if "help" in flags:
        print(_help(command, request))
    elif not request.options and "from" not in flags:
        also = "" if command == "fit" else ", or a run as --from"
        raise InputError(f"{command} needs a config. Give one as in --config go.yaml{also}.")
    elif "print_config" in flags:
        from lightning_tasks.api.subject import settings_with
        from lightning_tasks.api.training import settings_to_train_with

        with aside():
            is_fit = command == "fit"
            settings = (
                settings_to_train_with(request, "fresh" in flags)[0]
                if is_fit
                else settings_with(request, flags.get("from"))[0]
            )
        print(settings.as_yaml(), end="")
    elif command == "fit":
        from lightning_tasks.api.training import train

        train(request, "fresh" in flags, ["lightning-tasks", command, *args])
    elif command == "predict":
        from lightning_tasks.api.evaluation import predict_request

        predict_request(request, flags.get("from"), weights, flags.get("out"))
    elif command == "export":
        from lightning_tasks.api.exporting import export_request

        export_request(request, flags.get("from"), weights, flags.get("out"))
    else:
        from lightning_tasks.api.evaluation import evaluate

        evaluate(command, request, flags.get("from"), weights)


def _parse(command: str, args: list[str]) -> _Arguments:
    arguments, remaining = _Arguments(), list(args)
    flags = [name for name, (_, commands, _) in _FLAGS.items() if command in commands]
    while remaining:
        word = remaining.pop(0)
        option, has_value, value = word.partition("=")
        option = _SHORT.get(option, option)
        if not option.startswith("--"):
            raise InputError(f"{word}: is no option. Write each as --key VALUE, and a config as --config {word}.")
        key = option.removeprefix("--")
        if key not in flags and key.partition(".")[0] not in (*SECTIONS, *PLAIN_KEYS):
            if key in _FLAGS:
                hint = " To start from a checkpoint, use --model.init_from or --ckpt_path." if key == "from" else ""
                raise InputError(f"{option}: is not an option of {command}, only of {', '.join(_FLAGS[key][1])}.{hint}")
            nearest = suggest(key.partition(".")[0], [*flags, *SECTIONS, *PLAIN_KEYS], listed=False)
            raise InputError(f"{option}: unknown option. {nearest}")
        if key in _SWITCHES:
            if has_value:
                raise InputError(f"{option}: takes no value. Give it alone, or leave it out.")
        elif not has_value:
            if not remaining or remaining[0].startswith("--"):
                raise InputError(f"{option}: needs a value. Write {option} VALUE.")
            value = remaining.pop(0)
        if key in flags and key not in _SWITCHES and not value.strip():
            raise InputError(f"{option}: is empty. Give a value, or leave it out.")
        if key == "config":
            arguments.configs.append(value)
        elif key in flags:
            arguments.flags[key] = value
        else:
            arguments.overrides.append((key, value))
    return arguments


def _help(command: str, request: Request) -> str:
    from lightning_tasks.settings.section import settings_help

    rows = {f"{name} {value}": text for name, (value, commands, text) in _FLAGS.items() if command in commands}
    source = "--config FILE" if command == "fit" else "(--from RUN | --config FILE)"
    lines = [f"usage: lightning-tasks {command} {source} [--section.key VALUE ...]", "", "options:"]
    lines += [f"  --{flag:<20}{text}" for flag, text in (rows | _PLAIN_HELP).items()]
    return "\n".join([*lines, "", settings_help(request.options)])
