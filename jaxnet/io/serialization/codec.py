"""Lossless conversion of values to JSON and back. Types that JSON lacks become tagged objects, as {"tuple": [...]}."""

import base64
import dataclasses
import enum
import hashlib
import json
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, runtime_checkable

import jax
import numpy as np
from jaxtyping import PyTree
from scipy import sparse

from jaxnet.backend.devices import check_memory
from jaxnet.core.arrays import is_prng_key, is_traced
from jaxnet.core.capabilities import SupportsStateExport
from jaxnet.core.network import DefaultDt
from jaxnet.io.serialization.names import get_stored_name, is_record_type, is_saveable_type, resolve_stored_name
from jaxnet.io.serialization.stored_types import get_added_fields, get_stored_keys
from jaxnet.validation import InputError

type Json = bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None

_MAX_LIST_SIZE = 256  # elements of an array that is saved as a readable list; a larger one is saved as base64
_MIN_COMPRESSED_BYTES = 2**20
_SAMPLE_BYTES = 2**16  # the prefix of an array that decides whether it is worth compressing
_MAX_COMPRESSION_RATIO = 0.75  # of that prefix; random floats exceed it
_LIST_DTYPE_KINDS = "biuf"
_BASE64_DTYPE_KINDS = "biufcU"


@runtime_checkable
class _SupportsMigration(Protocol):
    def _migrate_loaded(self) -> object:
        """Return this record, as a file stored it, in its current form."""


def encode_value(value: object, get_name: Callable[[object], Json] = get_stored_name, is_digest: bool = False) -> Json:
    """Convert `value` to JSON data, representing each class and function by `get_name(definition)`.

    With `is_digest`, omit the tag of a flow's default `dt`, which must have the same digest as an equal explicit one,
    omit the fields in `ADDED_FIELDS` that are None, and compress no array.
    """

    def encode_node(node: PyTree) -> Json:
        if isinstance(node, enum.Enum):
            return {"enum": get_name(type(node)), "member": node.name}
        if is_prng_key(node):
            return {"key": encode_node(jax.random.key_data(node)), "kind": str(jax.random.key_impl(node))}
        if isinstance(node, DefaultDt) and not is_digest:
            return {**_encode_array(node, can_compress=False), "is_default_dt": True}
        if isinstance(node, np.ndarray | jax.Array):
            return _encode_array(node, can_compress=not is_digest)
        if isinstance(node, np.generic):
            return encode_node(node.item())
        if isinstance(node, float) and not math.isfinite(node):
            return {"float": str(node)}
        if node is None or isinstance(node, bool | int | float | str):
            return node
        if isinstance(node, complex):
            return {"complex": encode_node([node.real, node.imag])}
        if sparse.issparse(node):
            csr = sparse.csr_array(node)
            return {"sparse": encode_node([csr.data, csr.indices, csr.indptr]), "shape": list(map(int, csr.shape))}
        if issubclass(type(node), SupportsStateExport):
            state = encode_node(node.export_state())
            return {"instance": get_name(type(node)), "state": state, "checksum": _compute_checksum(state)}
        if is_record_type(type(node)):
            class_name = get_name(type(node))
            fields = {key: encode_node(getattr(node, name)) for key, name in _map_keys_to_fields(type(node)).items()}
            omitted = [name for name in get_added_fields(type(node)) if fields[name] is None] if is_digest else ()
            return {"class": class_name, "fields": {key: field for key, field in fields.items() if key not in omitted}}
        if isinstance(node, list):
            return list(map(encode_node, node))
        if isinstance(node, frozenset):  # sorted, since the order of iteration differs between processes
            return {"frozenset": sorted(map(encode_node, node), key=repr)}
        if isinstance(node, tuple):
            return {"tuple": list(map(encode_node, node))}
        if isinstance(node, dict) and all(isinstance(key, str) for key in node):
            return {"dict": {key: encode_node(child) for key, child in node.items()}}
        if isinstance(node, dict):
            return {"pairs": [encode_node(list(pair)) for pair in node.items()]}
        return {"type" if is_saveable_type(node) else "function": get_name(node)}

    return encode_node(value)


def decode_value(encoded: Json, using: Sequence[object], migrate_name: Callable[[str], str] | None) -> object:
    """Invert `encode_value`, given the user's definitions in `using`. `migrate_name` converts outdated stored names."""

    def resolve_name(name: str, is_class: bool) -> PyTree:
        return resolve_stored_name(migrate_name(name) if migrate_name else name, using, is_class)

    def decode_node(node: PyTree) -> PyTree:
        match node:
            case list():
                return list(map(decode_node, node))
            case {"class": str(name), "fields": dict(fields)}:
                record_type = resolve_name(name, is_class=True)
                return _build_record(record_type, {key: decode_node(child) for key, child in fields.items()})
            case {"instance": str(name), "state": state, "checksum": checksum}:
                if checksum != _compute_checksum(state):
                    raise InputError(
                        f"The saved {name!r:.60} does not match its checksum. It is corrupt or was edited."
                    )
                instance = object.__new__(resolve_name(name, is_class=True))
                instance.import_state(decode_node(state))
                return instance
            case {"array": content, "dtype": str(dtype), "shape": list(shape)}:
                array = _decode_array(content, np.dtype(dtype), shape, node.get("compression") == "zlib")
                return array.view(DefaultDt if node.get("is_default_dt") else np.ndarray)
            case {"enum": str(name), "member": str(member)}:
                return resolve_name(name, is_class=True).__members__[member]
            case {"key": key_data, "kind": str(implementation)}:
                return jax.random.wrap_key_data(decode_node(key_data), impl=implementation)
            case {"float": str(text)}:
                return float(text)
            case {"complex": list(components)}:
                return complex(*decode_node(components))
            case {"sparse": list(arrays), "shape": list(shape)}:
                matrix = sparse.csr_array(tuple(decode_node(arrays)), tuple(shape))
                matrix.check_format()  # SciPy's compiled code does not check the bounds of the indices
                return matrix
            case {"frozenset": list(children)}:
                return frozenset(decode_node(children))
            case {"tuple": list(children)}:
                return tuple(decode_node(children))
            case {"dict": dict(entries)}:
                return {key: decode_node(child) for key, child in entries.items()}
            case {"pairs": list(pairs)}:
                return dict(decode_node(pairs))
            case {"type": str(name)} | {"function": str(name)}:
                return resolve_name(name, is_class="type" in node)
            case dict():
                raise ValueError(f"an object has the unknown tags {list(node)[:3]}")
        return node

    return decode_node(encoded)


def _compute_checksum(encoded: Json) -> str:
    """Return a hash of `encoded` that does not depend on the file's whitespace or on the order of its keys."""
    return hashlib.sha256(json.dumps(encoded, sort_keys=True).encode()).hexdigest()[:16]


def _map_keys_to_fields(record_type: type) -> dict[str, str]:
    """Return {key in saved files: field name} for a named tuple or a dataclass, in the order of its fields."""
    keys, is_tuple = get_stored_keys(record_type), issubclass(record_type, tuple)
    names = getattr(record_type, "_fields", ()) if is_tuple else [item.name for item in dataclasses.fields(record_type)]
    return {keys.get(name, name): name for name in names}


def _build_record(record_type: type, stored_values: dict[str, object]) -> object:
    """Create a record without `__init__`, whose arguments may differ from the fields, and run its `__check_init__`.

    A record whose contents have grown since a release completes them in `_migrate_loaded`.
    """
    names = _map_keys_to_fields(record_type)
    # A field that was added after the file was written takes its default.
    values = _get_field_defaults(record_type) | {names.get(key, key): value for key, value in stored_values.items()}
    if mismatched := sorted(values.keys() ^ set(names.values())):
        raise InputError(f"The field {mismatched[0]!r} is in only one of the file and class {record_type.__name__}.")
    if issubclass(record_type, tuple):
        return tuple.__new__(record_type, [values[name] for name in names.values()])
    record: object = object.__new__(record_type)
    for name in names.values():
        object.__setattr__(record, name, values[name])
    for base in record_type.__mro__:
        if check_init := vars(base).get("__check_init__"):
            check_init(record)
    return record._migrate_loaded() if isinstance(record, _SupportsMigration) else record


def _get_field_defaults(record_type: type) -> dict[str, object]:
    """Return the converted default of each field that has one. Of the default factories, only `dict` is called."""
    defaults: dict[str, object] = dict(getattr(record_type, "_field_defaults", {}))  # of a named tuple
    for field in dataclasses.fields(record_type) if dataclasses.is_dataclass(record_type) else ():
        if field.default_factory is dict:
            defaults[field.name] = {}
        elif field.default is not dataclasses.MISSING:
            converter = field.metadata.get("converter")
            defaults[field.name] = converter(field.default) if converter else field.default
    return defaults


def _encode_array(value: np.ndarray | jax.Array, can_compress: bool) -> dict[str, Json]:
    """Encode an array as a list if it is small, real and finite, and otherwise as base64 of its little-endian bytes."""
    if is_traced(value) or value.dtype.kind not in _BASE64_DTYPE_KINDS:
        raise InputError(f"An array that is traced or has dtype {value.dtype} cannot be saved. Convert it to floats.")
    array = np.asarray(value)
    array = array.astype(array.dtype.newbyteorder("<"), copy=False)
    is_list = array.size <= _MAX_LIST_SIZE and array.dtype.kind in _LIST_DTYPE_KINDS and np.isfinite(array).all()
    header: dict[str, Json] = {"dtype": array.dtype.str, "shape": list(array.shape)}
    if is_list:
        return {"array": array.ravel().tolist(), **header}
    content = array.tobytes()
    if can_compress and _is_compressible(content):
        content, header["compression"] = zlib.compress(content, 1), "zlib"
    return {"array": base64.b64encode(content).decode(), **header}


def _is_compressible(content: bytes) -> bool:
    if len(content) < _MIN_COMPRESSED_BYTES:
        return False
    return len(zlib.compress(content[:_SAMPLE_BYTES], 1)) <= _MAX_COMPRESSION_RATIO * _SAMPLE_BYTES


def _decode_array(content: Json, dtype: np.dtype, shape: list[int], is_compressed: bool) -> np.ndarray:
    """Invert `_encode_array`. `content` is a base64 string or a list of numbers."""
    if dtype.kind not in (_BASE64_DTYPE_KINDS if isinstance(content, str) else _LIST_DTYPE_KINDS):
        raise ValueError(f"an array has the unsupported dtype {dtype}")
    if not isinstance(content, str):
        return np.array(content, dtype).reshape(shape)
    buffer = base64.b64decode(content, validate=True)
    if is_compressed:
        decompressor, byte_count = zlib.decompressobj(), math.prod(shape) * dtype.itemsize
        check_memory(f"An array of shape {tuple(shape)}", byte_count, "The file is too large or corrupt.")
        buffer = decompressor.decompress(buffer, byte_count + 1)
        if not decompressor.eof:
            raise ValueError("a compressed array does not match its shape")
    return np.frombuffer(buffer, dtype).reshape(shape).copy()
