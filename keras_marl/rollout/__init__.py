"""Collecting trajectories, from compiled envs and from Python ones."""
