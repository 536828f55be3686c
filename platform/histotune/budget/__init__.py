"""Allocation of a study's time budget."""
