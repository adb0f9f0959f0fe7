"""What every workload runs on: run folder, checkpoints, signals, loader and logs."""
