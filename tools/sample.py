"""Runs `espalier sample` from a checkout, without installing the package."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from framework.cli import main

if __name__ == "__main__":
    sys.exit(main(["sample", *sys.argv[1:]]))
