"""Atomic writes: permissions, symbolic links, and failures during a write."""

import os
import stat

import matplotlib.pyplot as plt
import pytest
from matplotlib.animation import PillowWriter

import jaxnet as jn
from jaxnet.io.serialization import saved_files
from jaxnet.plot import tours


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_overwrite_preserves_mode_and_symbolic_link(tmp_path, mode):
    target, link = tmp_path / "a.json", tmp_path / "link.json"
    jn.save(target, 1)
    target.chmod(mode)
    os.utime(target, (0, 0))
    link.symlink_to(target)
    for value, path in enumerate([target, link], 2):
        jn.save(path, value, overwrite=True)
        assert (jn.load(target), stat.S_IMODE(target.stat().st_mode), link.is_symlink()) == (value, mode, True)
    assert target.stat().st_mtime > 0


def test_temporary_copy_of_private_file_is_private(tmp_path, monkeypatch):
    modes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: modes.append(stat.S_IMODE(os.fstat(descriptor).st_mode)))
    (tmp_path / "default").touch()
    jn.save(tmp_path / "a.json", 1)
    (tmp_path / "a.json").chmod(0o600)
    jn.save(tmp_path / "a.json", 2, overwrite=True)
    assert modes == [stat.S_IMODE((tmp_path / "default").stat().st_mode), 0o600]


def test_replacement_requires_overwrite_and_failed_write_preserves_file(tmp_path, monkeypatch):
    path = tmp_path / "saved.json"
    for _ in range(2):
        jn.save(path, jn.Lorenz())
    with pytest.raises(jn.InputError, match="overwrite=True"):
        jn.save(path, jn.Cai())

    def raise_disk_full(descriptor):
        raise OSError("no space")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        jn.save(path, jn.Cai(), overwrite=True)
    assert (type(saved_files.load_value(path)), list(path.parent.iterdir())) == (jn.Lorenz, [path])


def test_animation_is_written_atomically(tmp_path):
    class FailingWriter(PillowWriter):
        def grab_frame(self, **options):
            super().grab_frame(**options)
            raise OSError("no space")

    animation = tours._AtomicAnimation(plt.figure(figsize=(0.2, 0.2)), lambda frame: [], 2)
    (path := tmp_path / "a.gif").write_text("old")
    with pytest.raises(OSError, match="no space"):
        animation.save(path, writer=FailingWriter())
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == {path: b"old"}
    animation.save(tmp_path / "a.html", writer="html")
    assert "a_frames/" in (tmp_path / "a.html").read_text() and len(list(tmp_path.glob("a_frames/*"))) == 2
    assert "data:image/png" in animation.to_jshtml()
    plt.close("all")
