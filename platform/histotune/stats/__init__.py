"""Statistical tests and confidence intervals on plain arrays."""
