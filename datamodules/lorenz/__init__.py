"""Trajectories and observations of a dynamical system, generated or read from a user's files."""
