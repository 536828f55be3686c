"""`histotune data check` and `histotune data fetch`."""

import argparse
import dataclasses
import json
from pathlib import Path

from histotune.cli.data_flags import add_data_flags, parse_data_options
from histotune.cli.parsing import Commands
from histotune.core.audits import Audit
from histotune.core.errors import InputError
from histotune.core.formatting import SPLIT_LABELS, format_truncated_list

_MAX_PRINTED_ROWS = 20
"""The limit for long lists. `--json` prints every row."""


def register_commands(commands: Commands) -> None:
    """Add the `data` command and its actions."""
    data = commands.add_parser("data", help="check a dataset, or download a public one")
    actions = data.add_subparsers(required=True, metavar="ACTION")

    check = actions.add_parser("check", help="audit a dataset as a study would read and split it")
    check.add_argument("source", metavar="SRC", help="a catalog name, demo, a directory, an archive or a manifest")
    check.add_argument("--json", action="store_true", help="print the audit as JSON")
    check.add_argument("--sheet", type=Path, metavar="FILE.jpg", help="write a contact sheet, one row per class")
    check.add_argument("--seed", type=int, default=42, metavar="N", help="seed of the split (default: %(default)s)")
    add_data_flags(check)
    check.set_defaults(handler=_run_check)

    fetch = actions.add_parser("fetch", help="download a public dataset")
    fetch.add_argument("name", metavar="NAME", help="a catalog name, such as kather2016")
    fetch.set_defaults(handler=_run_fetch)


def _run_check(args: argparse.Namespace) -> None:
    from histotune.data.audit import audit_dataset, render_contact_sheet
    from histotune.storage.remote import load_datasets

    if args.sheet and (args.sheet.exists() or args.sheet.suffix.lower() not in (".jpg", ".jpeg")):
        raise InputError(f"--sheet takes the name of a new .jpg file, not {args.sheet}.")
    (dataset,), _ = load_datasets([args.source], [], parse_data_options(args), args.seed)
    audit = audit_dataset(dataset)
    if args.sheet:
        try:
            args.sheet.write_bytes(render_contact_sheet(dataset))
        except OSError as error:
            raise InputError(f"Cannot write {args.sheet}: {error.strerror}.") from error
    if args.json:
        print(json.dumps(dataclasses.asdict(audit), indent=2))
    else:
        _print_audit(audit)


def _print_audit(audit: Audit) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    console = Console(markup=False, emoji=False, highlight=False)

    def print_table(first: str, columns: list[str], rows: dict[str, list[int]]) -> None:
        count_columns = (Column(name, justify="right") for name in columns)
        table = Table(Column(first, overflow="fold"), *count_columns, box=box.SIMPLE_HEAD, pad_edge=False)
        for name, values in rows.items():
            table.add_row(name, *(f"{value:,}" for value in values))
        console.print(table)

    groups = f", {audit.groups:,} groups" if audit.groups else ""
    print(f"{audit.name}: {audit.tiles:,} tiles, {len(audit.classes)} classes{groups}, {SPLIT_LABELS[audit.split]}")
    print("Read as:", "; ".join(f"{role}: {origin}" for role, origin in audit.roles.items()))
    rows = {name: [total, *(counts[name] for counts in audit.splits.values())] for name, total in audit.classes.items()}
    print_table("class", ["tiles", *audit.splits], rows)
    if audit.by_group:
        rows = {name: [counts[name] for counts in audit.groups_by_split.values()] for name in audit.classes}
        print_table("patients or slides", list(audit.groups_by_split), rows)
        printed_groups = list(audit.by_group.items())[:_MAX_PRINTED_ROWS]
        title = "group" if audit.groups <= _MAX_PRINTED_ROWS else f"group (first {_MAX_PRINTED_ROWS})"
        print_table(
            title, ["tiles", "classes"], {name: [sum(counts.values()), len(counts)] for name, counts in printed_groups}
        )
    print("Sizes:", format_truncated_list((f"{name} ({count:,})" for name, count in audit.sizes.items()), 6))
    print("Formats:", format_truncated_list(f"{name} ({count:,})" for name, count in audit.formats.items()))
    for title, sets in (("Exact copies", audit.exact_copies), ("Flipped or rotated copies", audit.turned_copies)):
        print(f"{title}: {sum(len(paths) - 1 for paths in sets):,}")
        for paths in sets[:_MAX_PRINTED_ROWS]:
            print(f"  {format_truncated_list(paths, 4)}")
    print(
        f"Colour alone reaches {audit.colour_accuracy:.1%} validation accuracy, "
        f"and the majority class {audit.majority_accuracy:.1%}."
    )
    for note in audit.notes:
        print(f"Note: {note}")


def _run_fetch(args: argparse.Namespace) -> None:
    from histotune.data.readers import catalog, demo

    if args.name == demo.NAME:
        print(f"{args.name} is in {demo.generate_dataset()}\n{demo.CREDIT}")
    else:
        print(f"{args.name} is in {catalog.fetch_dataset(args.name)}\nCredit: {catalog.get_entry(args.name).credit}")
