"""Presets, configs, fit, evaluate and load: what the command line and notebooks both call."""
