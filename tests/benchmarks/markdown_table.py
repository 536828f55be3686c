"""Markdown tables, printed row by row while a benchmark runs."""


def print_row(cells):
    """Print one row, and flush it."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(column_names):
    """Print the header row and the delimiter row."""
    print_row(column_names)
    print("|---" * len(column_names) + "|", flush=True)
