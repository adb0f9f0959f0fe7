"""Errors, checks, printing and files. Nothing here imports torch."""
