"""The flags of the ``lorenz`` commands, which call the functions in ``lorenz.api``."""
