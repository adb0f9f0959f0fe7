"""KataGo's Python trainer: its checkpoint format, its training folder, and taking over a run from it."""
