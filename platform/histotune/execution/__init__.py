"""Runs trials on Ray Tune, and other jobs as Ray tasks. No other package imports Ray."""
