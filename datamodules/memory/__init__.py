"""Long prompts with their answers: files as LongBench has them, and generated retrieval tasks."""
