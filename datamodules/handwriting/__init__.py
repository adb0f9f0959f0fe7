"""Recorded words: read from a bank or drawn from a font, and composed into examples."""
