"""KataGo's npz rows, from files on disk to packed batches."""
