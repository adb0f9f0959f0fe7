"""Training on whichever shuffle is the newest, while a shuffler keeps replacing it."""
