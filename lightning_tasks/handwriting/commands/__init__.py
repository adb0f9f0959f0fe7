"""The ``handwriting`` commands."""
