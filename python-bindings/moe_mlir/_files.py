"""Writes files whole or not at all."""

import os
from pathlib import Path


def publish(path: Path, contents: bytes, mode: int = 0o666) -> None:
    draft = path.with_name(f"{path.name}.{os.urandom(8).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(contents)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
