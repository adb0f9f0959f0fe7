"""Ensemble Kalman filters and smoothers, in plain torch. Members are (..., members, sites)."""
