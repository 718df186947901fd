"""A study on disk: its manifest, one journal of completed ranges for each process, and its final table."""

import contextlib
import dataclasses
import json
import os
import threading
import time
import uuid
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NotRequired, TypedDict, cast

from jaxtyping import PyTree

from jaxnet.core.network import Network
from jaxnet.io import atomic
from jaxnet.io.serialization import saved_files
from jaxnet.io.serialization.digests import compute_value_digest, has_user_code
from jaxnet.studies import migration
from jaxnet.studies.collector import StudyCollector
from jaxnet.studies.definition import StudyDefinition
from jaxnet.studies.entries import JournalEntry, get_range
from jaxnet.studies.extension import LayoutConversion, create_conversions, restrict_definition
from jaxnet.studies.layout import StudyLayout, select_disjoint
from jaxnet.studies.migration import Version1Manifest, is_version_1_manifest
from jaxnet.studies.table import Table
from jaxnet.validation import InputError

_MANIFEST, _JOURNALS, _TABLE_JSON, _TABLE_CSV = "study.json", "journal", "table.json", "table.csv"
_SUPERSEDED = "superseded"  # the directory of the tables from before an extension
_FIRST_LAYOUT_ID = ""
_ADDED_SETTINGS = {"stretch": False}  # their values in a manifest that does not record them
_DIGEST_NAMES = ("networks", "problems", "code", "step_counts")
_SYNC_SECONDS = 2.0  # the maximum loss of work in a power failure; a killed process loses nothing that it wrote


class Manifest(TypedDict):
    """The contents of study.json. A resuming call must have the same `settings` and `digests`."""

    settings: dict[str, object]
    digests: dict[str, str]
    environment: dict[str, str]  # the device kind and the library versions of the call that wrote the manifest
    layout: dict[str, PyTree]  # the fields of `StudyLayout`, as nested lists and dicts
    networks: dict[str, Network]
    layout_id: NotRequired[str]  # this key and the next are present after an extension
    earlier_layouts: NotRequired[dict[str, dict[str, PyTree]]]  # by ID, oldest first


class Checkpoint:
    """The directory that a running study reads and writes."""

    def __init__(self, path: object) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"`out` must be the path of a directory, but has type {type(path).__name__}.")
        self._directory = Path(path).expanduser()
        self._journal = self._directory / _JOURNALS / f"{uuid.uuid4().hex}.log"
        self._unsaved_entries: list[JournalEntry] = []
        self._layout_id = _FIRST_LAYOUT_ID
        self._conversions: dict[str, list[LayoutConversion]] = {_FIRST_LAYOUT_ID: []}
        self._lock, self._last_sync = threading.Lock(), time.monotonic()

    def open(self, definition: StudyDefinition) -> None:
        """Create the directory, or check that `definition` equals or extends its study, and record an extension."""
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            self._create_manifest_if_missing(_create_manifest(definition))
            saved = _read_manifest(self._directory)
            original = _restrict_to_manifest(definition, saved)
            self._check_settings(saved, original.settings | original.digests)
            if is_version_1_manifest(saved):
                saved = self._migrate_directory(saved, original, is_extended=original is not definition)
            manifest = saved if original is definition else self._extend_directory(saved, definition)
            self._layout_id, self._conversions = _get_layout_id(manifest), _create_conversions(manifest)
            self._journal.parent.mkdir(exist_ok=True)
        except OSError as error:
            raise InputError(f"`out` must be a writable directory: {self._directory}: {error.strerror}.") from None

    def read_entries(self) -> Iterator[JournalEntry]:
        """Yield the entries of all journals, in the current layout. Their ranges may overlap."""
        yield from self._unsaved_entries
        yield from _read_current_entries(self._directory, self._conversions)

    def append_entries(self, entries: Sequence[JournalEntry]) -> None:
        tag: JournalEntry = {} if self._layout_id == _FIRST_LAYOUT_ID else {"layout": self._layout_id}
        lines = b"".join(_format_line(entry | tag) for entry in entries)
        with self._lock, self._journal.open("ab") as file:
            file.write(lines)
            if time.monotonic() > self._last_sync + _SYNC_SECONDS:
                file.flush()
                os.fsync(file.fileno())
                self._last_sync = time.monotonic()

    def write_table(self, table: Table) -> None:
        """Write the finished table. Existing files are kept, since the user may have edited them."""
        if _get_layout_id(_read_manifest(self._directory)) != self._layout_id:
            return  # another process has extended the study, so `table` is stale
        portable = dataclasses.replace(table, networks=_select_portable_networks(table.networks))
        saved = saved_files.serialize_value(portable)
        for name, content in {_TABLE_CSV: table.to_csv().encode(), _TABLE_JSON: saved}.items():
            if not (self._directory / name).exists():
                atomic.write_bytes(self._directory / name, content, overwrite=True)

    def _create_manifest_if_missing(self, manifest: Manifest) -> None:
        path = self._directory / _MANIFEST
        # Listed first, because a concurrent process creates these after its manifest.
        existing = [name for name in (_JOURNALS, _TABLE_CSV, _TABLE_JSON) if (self._directory / name).exists()]
        if path.exists():
            return
        if existing:
            raise InputError(f"{self._directory} has {existing[0]} but no {_MANIFEST}. Choose another directory.")
        try:
            atomic.write_bytes(path, _serialize_manifest(manifest), overwrite=False)
        except InputError:
            if not path.exists():  # otherwise a concurrent process has created it
                raise

    def _check_settings(self, manifest: Manifest | Version1Manifest, current: Mapping[str, object]) -> None:
        """Raise an `InputError` for the first setting in `current` that has another value in `manifest`."""
        if is_version_1_manifest(manifest):
            saved = {**current, **_ADDED_SETTINGS, **manifest}  # another setting that it omits cannot conflict
        else:
            saved = {**_ADDED_SETTINGS, **manifest["settings"], **manifest["digests"]}
        for name, value in current.items():
            if (saved_value := saved.get(name)) != value:
                is_shown = name not in _DIGEST_NAMES and len(f"{saved_value}{value}") < 80
                detail = f" (saved {saved_value}, passed {value})" if is_shown else ""
                raise InputError(
                    f"This call and the study in {self._directory} differ in {name}{detail}. A call can only add "
                    "restarts, repeats, grid values, problems or networks to a study. Repeat its other settings, or "
                    "choose another directory."
                )

    def _migrate_directory(self, saved: Version1Manifest, definition: StudyDefinition, is_extended: bool) -> Manifest:
        """Convert a version 1 directory. A finished one is written only if `is_extended`, so it may be read-only."""
        shards = migration.reconstruct_shards(saved, migration.get_series_shapes(definition.plan))
        if shards is None:
            raise InputError(
                f"{self._directory} contains a version 1 study whose shards do not match the digest in {_MANIFEST}, "
                "so its journal cannot be assigned to restarts. Resume it with the jaxnet version that wrote it."
            )
        manifest, problems = _create_manifest(definition), [item.problem for item in definition.problems.values()]
        lines = filter(migration.is_version_1_entry, _read_all_entries(self._directory))
        entries = [migration.migrate_entry(entry, shards, problems) for entry in lines]
        if (self._directory / _TABLE_JSON).exists() and not is_extended:
            self._unsaved_entries = entries
            return manifest
        # The manifest is replaced last, so an interrupted migration is repeated by the next call.
        self._journal.parent.mkdir(exist_ok=True)
        content = b"".join(map(_format_line, entries))
        atomic.write_bytes(self._journal.with_name("migrated.log"), content, overwrite=True)
        atomic.write_bytes(self._directory / _MANIFEST, _serialize_manifest(manifest), overwrite=True)
        return manifest

    def _extend_directory(self, saved: Manifest, definition: StudyDefinition) -> Manifest:
        """Move the tables to `_SUPERSEDED`, and then replace `saved` by the manifest of `definition`, and return it.

        The directory is a valid study after each operation. Hosts that share it all write the same manifest.
        """
        manifest, saved_id = _create_manifest(definition), _get_layout_id(saved)
        earlier_layouts = manifest["earlier_layouts"] = saved.get("earlier_layouts", {}) | {saved_id: saved["layout"]}
        manifest["layout_id"] = compute_value_digest([saved_id, manifest["layout"]])
        for path in (self._directory / _TABLE_CSV, self._directory / _TABLE_JSON):
            if path.exists():
                (self._directory / _SUPERSEDED).mkdir(exist_ok=True)
                name = f"{path.stem}-{len(earlier_layouts)}-{self._journal.stem[:8]}{path.suffix}"
                with contextlib.suppress(FileNotFoundError):  # another host has moved it
                    path.rename(self._directory / _SUPERSEDED / name)
        atomic.write_bytes(self._directory / _MANIFEST, _serialize_manifest(manifest), overwrite=True)
        return manifest


def is_study_directory(path: Path) -> bool:
    return (path / _MANIFEST).is_file()


def list_paths(directory: Path) -> list[Path]:
    """Return the paths that belong to a study in `directory`, whether or not they exist yet."""
    names = (_MANIFEST, _JOURNALS, _TABLE_JSON, _TABLE_CSV, _SUPERSEDED)
    return [directory, *(directory / name for name in names), *(directory / _JOURNALS).glob("*.log")]


def load_table(directory: Path) -> Table:
    """Return the table of the completed restarts. `directory` is not modified, so the study may be running."""
    if (directory / _TABLE_JSON).exists():
        table = saved_files.load_value(directory / _TABLE_JSON)
        if not isinstance(table, Table):
            raise InputError(f"{directory / _TABLE_JSON} contains a {type(table).__name__}, not the study's Table.")
        return table
    saved = _read_manifest(directory)
    if is_version_1_manifest(saved):
        raise InputError(
            f"{directory} contains an unfinished version 1 study, which does not record the names and signs of its "
            "problems or the restarts of its journal entries. Repeat the jn.study call with this directory as `out`: "
            "it keeps the finished work, and makes the directory loadable."
        )
    try:
        collector, conversions = StudyCollector(StudyLayout(**saved["layout"])), _create_conversions(saved)
        completed = select_disjoint(map(get_range, _read_current_entries(directory, conversions)))
        collector.add_entries(_read_current_entries(directory, conversions), completed)
        return collector.build_table(saved["networks"], saved["settings"] | saved["environment"])
    except (ValueError, TypeError, LookupError, ArithmeticError, zlib.error) as error:
        raise InputError(f"The journal in {directory} does not match its {_MANIFEST} ({error!r:.120}).") from None


def _read_manifest(directory: Path) -> Manifest | Version1Manifest:
    saved = saved_files.load_value(directory / _MANIFEST)
    if isinstance(saved, dict) and (saved.keys() >= Manifest.__required_keys__ or is_version_1_manifest(saved)):
        return cast(Manifest, saved)
    raise InputError(f"{directory / _MANIFEST} is not the manifest of a study. Choose another directory.")


def _create_manifest(definition: StudyDefinition) -> Manifest:
    return Manifest(
        settings=definition.settings,
        digests=definition.digests,
        environment=definition.environment,
        layout=dataclasses.asdict(definition.layout),
        networks=definition.networks,
    )


def _restrict_to_manifest(definition: StudyDefinition, saved: Manifest | Version1Manifest) -> StudyDefinition:
    """Return the part of `definition` that corresponds to the study of `saved`."""
    if is_version_1_manifest(saved):
        labels = migration.infer_labels(saved, definition.networks, list(definition.problems))
        return restrict_definition(definition, *labels, dict(saved["grid"]), saved["restarts"], saved["repeats"])
    layout = StudyLayout(**saved["layout"])
    labels = layout.network_names, layout.problem_names
    return restrict_definition(definition, *labels, layout.grid, layout.restarts, layout.repeats)


def _get_layout_id(manifest: Manifest | Version1Manifest) -> str:
    return str(manifest.get("layout_id", _FIRST_LAYOUT_ID))


def _create_conversions(manifest: Manifest) -> dict[str, list[LayoutConversion]]:
    layouts = manifest.get("earlier_layouts", {}) | {_get_layout_id(manifest): manifest["layout"]}
    return create_conversions({layout_id: StudyLayout(**fields) for layout_id, fields in layouts.items()})


def _serialize_manifest(manifest: Manifest) -> bytes:
    return saved_files.serialize_value(manifest | {"networks": _select_portable_networks(manifest["networks"])})


def _select_portable_networks(networks: Mapping[str, Network]) -> dict[str, Network]:
    """Return the networks that load without the user's code."""
    return {name: network for name, network in networks.items() if not has_user_code(network)}


def _format_line(entry: JournalEntry) -> bytes:
    """Return a journal line: the CRC-32 of `entry` as JSON, in hexadecimal, and then that JSON."""
    text = json.dumps(entry).encode()
    return b"%08x %s\n" % (zlib.crc32(text), text)


def _read_all_entries(directory: Path) -> Iterator[JournalEntry]:
    """Yield the journal lines of every format version. A truncated line fails its checksum and is skipped."""
    for journal in sorted((directory / _JOURNALS).glob("*.log")):
        with journal.open("rb") as lines:
            for line in lines:
                checksum, _, text = line.rstrip().partition(b" ")
                if text and checksum == b"%08x" % zlib.crc32(text):
                    yield json.loads(text)


def _read_current_entries(directory: Path, conversions: Mapping[str, list[LayoutConversion]]) -> Iterator[JournalEntry]:
    """Yield the entries in the current layout. Skip those of a concurrent extension that `conversions` lacks."""
    for entry in _read_all_entries(directory):
        layout_id, parts = entry.pop("layout", _FIRST_LAYOUT_ID), [entry]
        if layout_id in conversions and not migration.is_version_1_entry(entry):
            for conversion in conversions[layout_id]:
                parts = [converted for part in parts for converted in conversion.convert_entry(part)]
            yield from parts
