"""A private directory of checksummed entries, with least-recently-used eviction."""

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path
from typing import Self

_SUFFIX = "-cache"  # JAX uses the same suffix, so entries that it wrote are evicted too
_CHECKSUM_SIZE = 32  # bytes


class DiskCache:
    """A map from keys to bytes that processes can share without locks. A damaged or untrusted entry is a miss.

    Entries are executable code, so one is read only if no other user could have written it.
    """

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self._path, self._max_bytes = directory, max_bytes  # JAX reads `_path` for its log

    @classmethod
    def open(cls, directory: Path, max_bytes: int) -> Self | None:
        """Create `directory` or make it private. Return None if that fails, or if another user owns it."""
        try:
            directory.mkdir(0o700, parents=True, exist_ok=True)
            if not _is_owned(status := directory.stat()):
                return None
            if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
                directory.chmod(status.st_mode & stat.S_IRWXU)
        except OSError:
            return None
        return cls(directory, max_bytes)

    def get(self, key: str) -> bytes | None:
        """Return the value of `key` and mark it as recently used, or return None."""
        path = self._path / f"{key}{_SUFFIX}"
        try:
            with path.open("rb") as file:
                content = file.read() if _is_trusted(os.fstat(file.fileno())) else b""
        except OSError:
            return None
        checksum, value = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
        if checksum != _compute_checksum(key, value):
            return None
        with contextlib.suppress(OSError):  # the file system may be read-only
            os.utime(path)
        return value

    def put(self, key: str, value: bytes) -> None:
        """Replace the value of `key` atomically. Do nothing if it exceeds the size limit or cannot be written."""
        if _CHECKSUM_SIZE + len(value) > self._max_bytes:
            return
        with contextlib.suppress(OSError):
            # With `_SUFFIX`, a temporary file that a killed process leaves is evicted like any entry.
            with tempfile.NamedTemporaryFile(suffix=_SUFFIX, dir=self._path, delete_on_close=False) as file:
                file.write(_compute_checksum(key, value) + value)
                file.close()
                os.replace(file.name, self._path / f"{key}{_SUFFIX}")
            self._evict_entries()

    def _evict_entries(self) -> None:
        """Delete the least recently used entries until the rest fit in `max_bytes`."""
        entries = []
        for path in self._path.glob(f"*{_SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):  # another process has evicted it
                status = path.lstat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        total_bytes = 0
        for _, size, path in sorted(entries, reverse=True):
            total_bytes += size
            if total_bytes > self._max_bytes:
                path.unlink(missing_ok=True)


def _compute_checksum(key: str, value: bytes) -> bytes:
    """Return a digest that includes `key`, so that a renamed entry is invalid."""
    return hashlib.sha256(key.encode() + b"\0" + value).digest()


def _is_owned(status: os.stat_result) -> bool:
    """Return whether this user owns the file. Windows reports no owner, and keeps a user's profile private."""
    return os.name != "posix" or status.st_uid == os.geteuid()


def _is_trusted(status: os.stat_result) -> bool:
    """Return whether only this user can write the file."""
    return os.name != "posix" or (_is_owned(status) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))
