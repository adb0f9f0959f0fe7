"""The flags of ``memory generate``. No torch is imported."""

from lightning_tasks.memory.config import GenerateConfig
from lightning_tasks.settings.flags import Flags, naming_flags

_MAX_PROMPT_BYTES = 20_000_000


def generate(args: list[str]) -> None:
    epilog = "Settings such as --model.language_model NAME and --model.cache_size N override the run's."
    about = "Answer a prompt, or each --question on a document, by greedy decoding. Only the answers go to stdout."
    flags = Flags("memory generate", about, epilog)
    flags.flags_for_text("The prompt or the document.")
    sources = "A run folder, a checkpoint, an export or evo-memory's .pt file. The default is memory.yaml's run."
    flags.flags_for_weights(sources, has_averages=False)
    flags.flag("question", str, GenerateConfig.help("question"), short="q", action="append")
    flags.declare(GenerateConfig, "max_new_tokens", "chat", "picture", "save_cache", "load_cache")
    flags.flag_for_device()
    settings: list[tuple[str, str]] = []
    given, text = flags.read_with_text(args, settings, '"What is the code?"', _MAX_PROMPT_BYTES, "load_cache")
    config = flags.config(GenerateConfig, given)

    from lightning_tasks.memory.commands.generation import answer_prompt, answer_questions

    with naming_flags():
        (answer_questions if config.is_about_document else answer_prompt)(text, given.source, dict(settings), config)


SUBCOMMANDS = {
    "generate": (generate, "answer a prompt, or questions on a document, while an eviction policy prunes the cache")
}
