"""The data options, which every command that takes a source shares."""

import argparse

from histotune.data.options import Reading


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    """Add the data options to `parser`."""
    flags = parser.add_argument_group("reading tiles")
    flags.add_argument(
        "--layout",
        action="append",
        metavar="[SRC:]ROLE/…",
        help="the role of each directory level: split, class, patient, slide or *, as in patient/class",
    )
    flags.add_argument(
        "--columns",
        action="append",
        metavar="[SRC:]ROLE=NAME,…",
        help="a manifest's columns for path, label, patient, slide and split; an empty NAME means none",
    )
    flags.add_argument(
        "--class-map",
        action="append",
        metavar="[SRC:]old=new,…",
        help="rename classes, all at once and first; two to one name merge, and old= drops; may be repeated",
    )
    flags.add_argument("--classes", metavar="a,b,c", help="then keep these classes only")
    flags.add_argument("--group", metavar="REGEX", help="finds a tile's patient or slide in its relative path")
    flags.add_argument("--mpp", action="append", metavar="[SRC:]X", help="microns per pixel; may be repeated")
    flags.add_argument(
        "--split",
        choices=("auto", "tile"),
        default="auto",
        help="auto keeps each group in one split; tile ignores groups, which inflates scores",
    )
    flags.add_argument("--skip-unreadable", action="store_true", help="exclude files that cannot be read")


def parse_data_options(args: argparse.Namespace) -> Reading:
    """Return the data options in `args`."""
    return Reading(
        class_map=tuple(args.class_map or ()),
        classes=tuple(name.strip() for name in (args.classes or "").split(",") if name.strip()),
        group=args.group,
        mpp=tuple(args.mpp or ()),
        split=args.split,
        skip_unreadable=args.skip_unreadable,
        layout=tuple(args.layout or ()),
        columns=tuple(args.columns or ()),
    )
