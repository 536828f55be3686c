"""Test-set evaluation, ensembling and cross-validation."""
