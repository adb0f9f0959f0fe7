"""Runs side by side: as a page, a picture, a table, or the output of a cell. No torch is imported."""
