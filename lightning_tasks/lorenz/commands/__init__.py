"""What the ``lorenz`` commands and a notebook both call."""
