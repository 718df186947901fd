"""Atomic file writes, which replace different contents only on request."""

import contextlib
import os
import shutil
import uuid
from pathlib import Path

from jaxnet.validation import InputError


def resolve_destination(path: object) -> Path:
    """Return `path` with `~` and symbolic links resolved. Raise an `InputError` if no file can be written there."""
    if not isinstance(path, str | os.PathLike):
        hint = "It is the first argument, as in `jn.save('net.json', network)`."
        raise InputError(f"`path` must be a string or a path-like object, but has type {type(path).__name__}. {hint}")
    target = Path(os.path.realpath(Path(path).expanduser()))
    is_directory_writable = target.parent.is_dir() and os.access(target.parent, os.W_OK)
    if not is_directory_writable or (target.exists() and not target.is_file()):
        raise InputError(f"The output path '{path}' must name a regular file in an existing, writable directory.")
    return target


def write_bytes(path: str | os.PathLike[str], content: bytes, overwrite: bool) -> None:
    """Write `content` to a temporary file, then move it to `path`, or to its target if `path` is a symbolic link.

    With `overwrite`, a replaced file keeps its permissions. Without it, an existing file must already equal `content`.
    """
    target = resolve_destination(path)
    is_replacement = overwrite and target.exists()
    temporary_path = target.with_name(f".jaxnet-{uuid.uuid4().hex}.part")
    try:
        # The new content of a private file must not be readable while it is written.
        mode = 0o600 if is_replacement else 0o666
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if is_replacement:
            _copy_permissions(target, temporary_path)
        if overwrite:
            os.replace(temporary_path, target)
        elif not _create_exclusive_link(temporary_path, target) and target.read_bytes() != content:
            raise InputError(f"'{path}' already exists with different contents. Pass `overwrite=True` to replace it.")
    finally:
        temporary_path.unlink(missing_ok=True)


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy the mode and the access control list, and the group and owner if this process may set them."""
    if hasattr(os, "chown"):
        status = source.stat()
        with contextlib.suppress(OSError):
            os.chown(destination, -1, status.st_gid)
            os.chown(destination, status.st_uid, -1)
    with contextlib.suppress(PermissionError):  # FAT and some network file systems have no modes
        shutil.copystat(source, destination)
        os.utime(destination)


def _create_exclusive_link(source: Path, target: Path) -> bool:
    """Hard-link `source` as `target`, or rename it if links are unsupported. Return False if `target` exists."""
    try:
        os.link(source, target)
    except OSError:  # also raised by a file system without hard links
        if target.exists():
            return False
        os.replace(source, target)
    return True
