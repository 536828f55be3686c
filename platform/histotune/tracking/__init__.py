"""Mirroring of run directories to MLflow."""
