"""Entry point of `python -m histotune`."""

import sys

from histotune.cli import main

sys.exit(main())
