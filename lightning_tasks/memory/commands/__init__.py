"""The ``memory`` commands."""
