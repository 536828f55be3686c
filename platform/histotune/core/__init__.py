"""Recipes, search spaces, records, metrics and errors."""
