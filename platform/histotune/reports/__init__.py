"""The HTML report of a run, with its figures, tables and verdict."""
