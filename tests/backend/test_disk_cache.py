"""The cache directory: damaged entries, permissions, its size limit and concurrent use."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxnet.backend.disk_cache import DiskCache

requires_posix = pytest.mark.skipif(os.name != "posix", reason="Windows has no permission bits")


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "cache" / "jaxnet"


@pytest.fixture
def cache(directory):
    cache = DiskCache.open(directory, max_bytes=1000)
    cache.put("key", b"value")
    return cache


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?", lambda _: b"garbage" * 9]
)
def test_damaged_entry_is_a_miss_and_is_replaced(cache, directory, damage):
    (path,) = directory.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.get("key") is None
    cache.put("key", b"value")
    assert cache.get("key") == b"value" and list(directory.iterdir()) == [path]


def test_renamed_entry_is_a_miss(cache, directory):
    (directory / "key-cache").rename(directory / "other-cache")
    assert cache.get("other") is None


@requires_posix
def test_directory_and_entries_are_private(cache, directory):
    assert [stat.S_IMODE(path.stat().st_mode) for path in (directory, *directory.iterdir())] == [0o700, 0o600]
    directory.chmod(0o777)
    DiskCache.open(directory, 1000)
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700


@requires_posix
@pytest.mark.parametrize("mode", [0o620, 0o602])
def test_entry_that_others_can_write_is_a_miss(cache, directory, mode):
    (directory / "key-cache").chmod(mode)
    assert cache.get("key") is None


@requires_posix
def test_directory_and_entries_of_another_user_are_not_used(cache, directory, monkeypatch):
    other_user = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_user)
    assert cache.get("key") is None and DiskCache.open(directory, 1000) is None


def test_unusable_directory_raises_no_error(cache, directory):
    assert DiskCache.open(directory / "key-cache" / "jaxnet", 1000) is None
    directory.rename(directory.with_name("moved"))
    cache.put("key", b"value")
    assert cache.get("key") is None


def test_least_recently_used_entries_are_evicted(directory):
    cache = DiskCache.open(directory, max_bytes=1000)
    (directory / "notes.txt").write_bytes(bytes(2000))
    for index, key in enumerate("abc"):
        cache.put(key, bytes(300))
        os.utime(directory / f"{key}-cache", (index, index))
    cache.get("a")
    cache.put("d", bytes(300))
    cache.put("oversized", bytes(1000))
    assert sorted(path.name for path in directory.iterdir()) == ["a-cache", "c-cache", "d-cache", "notes.txt"]


def test_concurrent_writers_expose_only_complete_entries(directory):
    values = [bytes([index]) * 100_000 for index in range(4)]

    def write_and_read(value):
        cache = DiskCache.open(directory, max_bytes=10**6)
        cache.put("key", value)
        return cache.get("key")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, values * 10)) <= set(values)
    assert [path.name for path in directory.iterdir()] == ["key-cache"]
