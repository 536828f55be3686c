"""Run directories and caches, local or remote."""
