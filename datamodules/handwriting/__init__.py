"""Recorded words: read from files or drawn from a font, and composed into examples."""
