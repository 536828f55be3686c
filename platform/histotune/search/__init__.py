"""Samplers, pruning rules and the state of a search."""
