"""Saving and loading of networks, problems and results in jaxnet's JSON format, which uses no pickle."""

import json
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import equinox as eqx
import jax
import numpy as np

import jaxnet
from jaxnet.io import atomic
from jaxnet.io.serialization.codec import decode_value, encode_value
from jaxnet.validation import InputError

_FORMAT_VERSION = 2
_SIGNATURE = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"format"\s*:\s*"jaxnet"')  # after an optional byte order mark

# Format version 1 names a class that is not exported by its module path. Each entry is
# (subpackage in version 1, prefix of the stable names, modules of that subpackage whose classes have that prefix).
# These names describe the files, not the current package, so they do not change when a module moves.
_VERSION_1_MODULES = (
    ("analysis", "analysis", "basin_maps classes stability"),
    ("core", "core", "parameters problem schedules steppers"),
    ("core", "results", "ledger"),
    ("energies", "energies", "quadratic spins tours"),
    ("memory", "memory", "coding design loading store"),
    ("networks", "learned_metric", "learned_metric"),
    ("networks", "networks", "activations assignment_scales colours complex_flow descent discrete douglas_rachford"),
    ("networks", "networks", "exchanges moves oscillators potts programs refractory secants swaps tour_scales"),
    ("networks", "splitting", "splitting"),
    ("problems", "convex", "convex_program embedding plane sets terms"),
    ("problems", "couplings", "couplings"),
    ("problems", "problems", "function permutations qap roads spin_grid spins tour_grid"),
    ("solving", "results", "program_result"),
    ("tuning", "tuning", "outcome"),
)
_VERSION_1_PREFIXES = {
    f"jaxnet.{subpackage}.{module}": prefix
    for subpackage, prefix, modules in _VERSION_1_MODULES
    for module in modules.split()
}


def save(
    path: str | os.PathLike[str], value: object, *, overwrite: bool = False, notes: Mapping[str, object] | None = None
) -> None:
    """Write `value` atomically to a JSON file, from which `load` restores it exactly.

    Args:
        path: The file to write. Its directory must exist.
        value: A network, a problem, a result, a `Memory`, a `Tuned` or a `Table`, or a list or dict of them.
            User-defined classes and functions are saved by name.
        overwrite: Whether to replace an existing file whose contents differ.
        notes: Metadata to store in the file for human readers. `load` ignores it.
    """
    atomic.resolve_destination(path)  # report an invalid `path` before encoding `value`
    atomic.write_bytes(path, serialize_value(value, notes), overwrite)


def serialize_value(value: object, notes: Mapping[str, object] | None = None) -> bytes:
    """Return the contents of the file that `save` writes for `value` and `notes`."""
    document: dict[str, object] = {"format": "jaxnet", "version": _FORMAT_VERSION, "written_by": get_library_versions()}
    document |= {"notes": encode_value(dict(notes))} if notes else {}
    document["value"] = encode_value(value)
    return f"{json.dumps(document, allow_nan=False)}\n".encode()


def get_library_versions() -> dict[str, str]:
    return {"jaxnet": jaxnet.__version__, "jax": jax.__version__, "equinox": eqx.__version__, "numpy": np.__version__}


def is_saved_file(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is a file that starts with the signature that `save` writes, regardless of its suffix."""
    if not Path(path).is_file():
        return False
    with open(path, "rb") as file:
        return bool(_SIGNATURE.match(file.read(200)))


def load_value(path: str | os.PathLike[str], using: Sequence[object] = ()) -> object:
    """Return the value that `save` wrote to `path`. `using` lists user definitions that cannot be found by name."""
    content = Path(path).read_bytes()
    try:
        if not _SIGNATURE.match(content):
            raise InputError('The file was not written by `jn.save`: it does not start with "format": "jaxnet".')
        document = json.loads(content)
        if (version := document["version"]) not in (1, _FORMAT_VERSION):
            raise InputError(f"The format version is {version!r}, but must be 1 or {_FORMAT_VERSION}. Upgrade jaxnet.")
        using = using if isinstance(using, list | tuple) else [using]
        return decode_value(document["value"], using, migrate_type_name if version == 1 else None)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, zlib.error) as error:
        raise InputError(f"{path} is corrupt or truncated ({error!r:.120}). Save or copy it again.") from None


def migrate_type_name(name: str) -> str:
    """Convert a stored `name` from version 1 to version 2. Exported and user-defined names are the same in both."""
    module, _, class_name = name.partition(":")
    return f"jaxnet:{_VERSION_1_PREFIXES[module]}.{class_name}" if module in _VERSION_1_PREFIXES else name
