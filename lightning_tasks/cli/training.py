"""``fit``, ``validate``, ``test``, ``predict`` and ``export``: their flags, and the settings among them."""

import shlex
from argparse import SUPPRESS
from typing import Any

from lightning_tasks.core.console import aside
from lightning_tasks.core.errors import InputError
from lightning_tasks.settings.flags import Flags, path
from lightning_tasks.settings.options import ConfigSources

_EVALUATING = ("validate", "test", "predict", "export")
_ALL = ("fit", *_EVALUATING)
# For each flag: the commands that take it, its kind, its help, and what else argparse is told.
_FLAGS: dict[str, tuple[tuple[str, ...], Any, str, dict[str, Any]]] = {
    "config": (
        _ALL,
        path,
        "a YAML file, else a preset; of several, later ones win",
        {"short": "c", "action": "append"},
    ),
    "from": (_EVALUATING, path, "a run folder (its best checkpoint, else its last) or a checkpoint", {}),
    "weights": (_ALL, str, "which of a checkpoint's weights to take", {"choices": ["auto", "live", "averaged"]}),
    "out": (("predict", "export"), path, "the file to write; default: in the run folder", {}),
    "cache-sizes": (("test",), str, "for a memory, a curve over these tokens or fractions, as in 1/8,1/4", {}),
    "fresh": (("fit",), bool, "move the old run aside and start over", {}),
    "print_config": (_ALL, bool, "print all settings and stop", {}),
}
_SETTINGS_HELP = """
  --name NAME           use the folder runs/NAME
  --time_limit TIME     save and exit 0 after this long: seconds, 90m, 12h or HH:MM:SS
  --model CLASS         your own LightningModule, as module.Class; likewise --data, --optimizer and --lr_scheduler
  --device DEVICE       cpu, cuda, cuda:N, mps, or auto for the best there is
  --seed_everything N   the seed; default: 0
  --ckpt_path FILE      go on from, or evaluate, this checkpoint; also last or best
  --stages LIST         stages as YAML, or the names of those of the config's to run, or null for none
  --logger wandb        also log to Weights & Biases; --logger.offline true needs no account
  --SECTION.KEY VALUE   a setting from the sections below; --SECTION null switches a callback off
"""


def run(command: str, args: list[str]) -> None:
    """Read the configs, and only then pay for importing torch."""
    flags, overrides = _flags(command), list[tuple[str, str]]()
    given = vars(flags.read(args, overrides))
    for word in given["words"]:
        raise InputError(
            f"{word}: is no option. Write each as --key VALUE, and a config as --config {shlex.quote(word)}"
        )
    if command == "fit" and given["weights"]:
        overrides.append(("model.init_weights", given["weights"]))
    if given.get("cache_sizes") is not None:
        overrides.append(("model.cache_sizes", given["cache_sizes"]))
    sources, source = ConfigSources.of(given["config"] or [], overrides, command), given.get("from")
    weights: Any = given["weights"] or "auto"
    if given["help"]:
        from lightning_tasks.settings.section import settings_help

        print(f"{flags.format_help().rstrip()}{_SETTINGS_HELP}\n{settings_help(sources.options)}")
    elif not sources.options and source is None:
        also = "" if command == "fit" else ", or a run as --from"
        raise InputError(f"{command} needs a config. Give one as in --config go.yaml{also}.")
    elif given["print_config"]:
        from lightning_tasks.api.loaded_model import settings_with
        from lightning_tasks.api.training import settings_to_train_with

        with aside():
            is_fit, fresh = command == "fit", given.get("fresh", False)
            settings, _ = settings_to_train_with(sources, fresh) if is_fit else settings_with(sources, source)
        print(settings.as_yaml(), end="")
    elif command == "fit":
        from lightning_tasks.api.training import train

        train(sources, given["fresh"], ["lightning-tasks", command, *args])
    elif command == "predict":
        from lightning_tasks.api.evaluation import predict_from

        predict_from(sources, source, weights, given["out"])
    elif command == "export":
        from lightning_tasks.api.exporting import export_from

        export_from(sources, source, weights, given["out"])
    else:
        from lightning_tasks.api.evaluation import evaluate

        evaluate(command, sources, source, weights)


def _flags(command: str) -> Flags:
    flags = Flags(command, None, own_help=True)
    source = "--config FILE" if command == "fit" else "(--from RUN | --config FILE)"
    flags.usage = f"%(prog)s {source} [--section.key VALUE ...]"
    flags.add_argument("words", nargs="*", help=SUPPRESS)
    for name, (commands, kind, about, settings) in _FLAGS.items():
        if command in commands:
            flags.flag(name, kind, about, **settings)
        else:
            hint = " To start from a checkpoint, use --model.init_from or --ckpt_path." * (name == "from")
            flags.refused[name] = f"is not an option of {command}, only of {', '.join(commands)}.{hint}"
    return flags
