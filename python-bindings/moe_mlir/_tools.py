"""The entry point of the wheel's command-line tools."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    """Becomes the tool that this script is named for."""
    # Python ignores these, and the tool would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "bin" / "moe-tools", sys.argv)
