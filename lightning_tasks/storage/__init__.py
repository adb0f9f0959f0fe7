"""What is on disk: the run folder, checkpoints, metrics, arrays and figures."""
