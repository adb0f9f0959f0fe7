"""Runs read back and compared. Nothing here imports torch."""
