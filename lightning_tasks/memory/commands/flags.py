"""``memory generate``."""

from lightning_tasks.settings.flags import Flags, naming_flags, path, whole_number

_MAX_PROMPT_BYTES = 20_000_000


def generate(args: list[str]) -> None:
    epilog = "Settings such as --model.language_model NAME and --model.cache_size N override the run's."
    flags = Flags("memory generate", "Answer a prompt greedily. Only the answer goes to stdout.", epilog)
    flags.flags_for_text("the prompt")
    sources = "a run folder, a checkpoint, an export or the original's .pt file (default: memory.yaml's run)"
    flags.flags_for_weights(sources, has_averages=False)
    flags.flag("max-new-tokens", whole_number, "the longest answer (default: 64, and 1 for the demonstration model)")
    flags.flag("chat", str, "use the model's chat template (default: as the run did)", choices=["true", "false"])
    flags.flag("picture", path, "a .png file that shows which tokens were kept")
    flags.flag_for_device()
    settings: list[tuple[str, str]] = []
    given, text = flags.read_with_text(args, settings, '"What is the code?"', _MAX_PROMPT_BYTES)

    from lightning_tasks.memory.commands.generation import generate as answer

    chat = None if given.chat is None else given.chat == "true"
    with naming_flags():
        answer(
            text, given.source or "memory.yaml", dict(settings), given.max_new_tokens, chat, given.picture, given.device
        )


SUBCOMMANDS = {"generate": (generate, "answer a prompt while an evolved memory prunes the cache")}
