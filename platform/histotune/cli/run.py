"""`histotune run`: runs a shipped study by name, or a study file by path."""

import argparse
import runpy
import sys
from pathlib import Path

from histotune.cli.parsing import Commands
from histotune.core.errors import InputError
from histotune.core.paths import check_access


def find_shipped_studies() -> dict[str, Path]:
    """Return the study files by name. They are inside the package in a wheel, and beside `platform/` in a checkout."""
    package = Path(__file__).parents[1]
    directory = package / "searches" if (package / "searches").is_dir() else package.parents[1] / "searches"
    return {path.stem: path for path in sorted(directory.glob("*.py"))}


def _run_study(args: argparse.Namespace) -> None:
    studies = find_shipped_studies()
    path = studies.get(args.study) or Path(args.study)
    check_access(path)
    if not path.is_file():
        raise InputError(f"There is no study {args.study!r}. Pass a Python file, or one of: {', '.join(studies)}.")
    sys.argv = [str(path), *args.flags]
    sys.path.insert(0, str(path.absolute().parent))  # Make sibling modules importable, as `python FILE` does.
    runpy.run_path(str(path), run_name="__main__")


def register_commands(commands: Commands) -> None:
    """Add the `run` command."""
    parser = commands.add_parser("run", help="run a study", description="`histotune run STUDY --help` lists the flags.")
    parser.add_argument("study", metavar="STUDY", help=f"a Python file, or one of: {', '.join(find_shipped_studies())}")
    parser.add_argument("flags", nargs=argparse.REMAINDER, metavar="FLAGS")
    parser.set_defaults(handler=_run_study)
