"""Benchmarks. Run one from the repository root with `PYTHONPATH=tests python -m benchmarks.NAME`."""
