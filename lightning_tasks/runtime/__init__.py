"""Exact resume, and the hooks through which a task and its data take part in a run."""
