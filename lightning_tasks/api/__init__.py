"""fit, evaluate, export and load: what the command line and notebooks both call."""
