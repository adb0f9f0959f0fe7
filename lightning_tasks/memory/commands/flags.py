"""``memory generate``."""

from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import absolute
from lightning_tasks.settings.flags import Flags, naming_flags, path, whole_number

_MAX_PROMPT_BYTES = 20_000_000


def generate(args: list[str]) -> None:
    epilog = "Settings such as --model.language_model NAME and --model.cache_size N override the run's."
    about = "Answer a prompt, or each --question on a document, greedily. Only the answers go to stdout."
    flags = Flags("memory generate", about, epilog)
    flags.flags_for_text("the prompt or the document")
    sources = "a run folder, a checkpoint, an export or the original's .pt file (default: memory.yaml's run)"
    flags.flags_for_weights(sources, has_averages=False)
    flags.flag("max-new-tokens", whole_number, "the longest answer (default: 64, and 1 for the demonstration model)")
    flags.flag("chat", str, "use the model's chat template (default: as the run did)", choices=["true", "false"])
    flags.flag("picture", path, "a .png file that shows which tokens were kept")
    flags.flag("question", str, "on the text, which is pruned first; give any number", short="q", action="append")
    flags.flag("save-cache", path, "a .safetensors file for the pruned text")
    flags.flag("load-cache", path, "such a file in place of the text; it needs no run")
    flags.flag_for_device()
    settings: list[tuple[str, str]] = []
    given, text = flags.read_with_text(args, settings, '"What is the code?"', _MAX_PROMPT_BYTES, "load_cache")
    if given.load_cache is not None and not given.question:
        raise InputError("--load-cache: there is nothing to answer. Add --question TEXT.")
    if (is_document := given.question or given.save_cache) and given.picture:
        raise InputError("--picture: is drawn for a single prompt. Leave it out, or put the question into the text.")

    from lightning_tasks.memory.commands import generation

    shared = (dict(settings), given.max_new_tokens, None if given.chat is None else given.chat == "true")
    with naming_flags():
        if is_document:
            document = text if given.load_cache is None else absolute(given.load_cache)
            generation.ask(document, given.question or [], given.source, *shared, given.save_cache, given.device)
        else:
            generation.generate(text, given.source or "memory.yaml", *shared, given.picture, given.device)


SUBCOMMANDS = {"generate": (generate, "answer a prompt, or questions on a document, while a memory prunes the cache")}
