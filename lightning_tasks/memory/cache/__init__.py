"""A language model's KV cache under an eviction policy."""
