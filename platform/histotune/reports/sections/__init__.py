"""The sections of the report. Each `build_*` function yields blocks, or nothing if the run has no such data."""
