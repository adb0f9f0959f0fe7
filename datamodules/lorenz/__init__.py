"""Trajectories on a ring of sites: generated, or read from a user's file."""
