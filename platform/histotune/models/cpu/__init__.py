"""Faster CPU implementations of layers and frozen trunks."""
