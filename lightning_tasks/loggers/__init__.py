"""A run's output: metrics.jsonl, TensorBoard, W&B and the progress bar."""
