"""Compiled code on disk. It needs no lock: entries appear by rename, and are checked when read.

Entries are native code, so only those that nobody but this user or root can have written are read.
"""

import hashlib
import os
import re
import stat
import warnings
from contextlib import suppress
from pathlib import Path

from ._errors import ArgumentError
from ._files import publish

_DEFAULT_MEGABYTES = 1024
# Entries, and the drafts of writers that were killed. Nothing else in the folder is ours.
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.moe(\.[0-9a-f]{16})?")


def _get_folder() -> Path:
    if folder := os.environ.get("MOE_CACHE_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "moe-mlir")


def _get_limit() -> int:
    text = os.environ.get("MOE_CACHE_MEGABYTES") or str(_DEFAULT_MEGABYTES)
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise ArgumentError(f"MOE_CACHE_MEGABYTES is {text!r}, but must be a number from 0 up")
    return int(float(text) * 2**20)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _sum_up(key: str, code: bytes) -> bytes:
    """It covers the key, so an entry is worthless under another name."""
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    if not _get_limit():
        return None
    path = _get_folder() / f"{key}.moe"
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or not _is_private(status):
                return None
            checksum, code = file.read(hashlib.sha256().digest_size), file.read()
    except OSError:
        return None
    if checksum != _sum_up(key, code):
        return None
    with suppress(OSError):
        os.utime(path)
    return code


def write(key: str, code: bytes) -> None:
    if not (limit := _get_limit()):
        return
    folder = _get_folder()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        publish(folder / f"{key}.moe", _sum_up(key, code) + code, 0o600)
        _trim(folder, limit)
    except OSError as error:
        warnings.warn(f"compiled code is not kept in {folder}: {error.strerror}", stacklevel=1)


def _trim(folder: Path, limit: int) -> None:
    """Keeps what was used last. Other processes may be doing the same."""
    entries = []
    for path in folder.iterdir():
        if _OWN_NAME.fullmatch(path.name):
            with suppress(OSError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        limit -= size
        if limit < 0:
            with suppress(OSError):
                path.unlink()
