import errno
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from engine.atomic import append_record, atomic_write

ROOT = Path(__file__).parents[1]


def disable_unnamed_files(monkeypatch):
    """Make ``os.open`` behave as on a file system without ``O_TMPFILE``."""

    def open_named_file(path, flags, *args, **kwargs):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))
        return open_file(path, flags, *args, **kwargs)

    open_file = os.open
    if sys.platform == "linux":
        monkeypatch.setattr(os, "open", open_named_file)


def supports_unnamed_files(directory):
    try:
        os.close(os.open(directory, os.O_TMPFILE | os.O_WRONLY))
    except AttributeError, OSError:
        return False
    return True


@pytest.fixture(params=["unnamed", "named"])
def target(request, tmp_path, monkeypatch):
    """A path on a file system with ``O_TMPFILE``, and on one without it."""
    if request.param == "named":
        disable_unnamed_files(monkeypatch)
    return tmp_path / "target"


def write_file(path, data, **options):
    with atomic_write(path, **options) as file:
        file.write(data)


def test_target_is_unchanged_until_the_block_exits(target):
    write_file(target, b"old")
    with atomic_write(str(target)) as file:
        file.write(b"new")
        file.flush()
        assert target.read_bytes() == b"old"
    assert target.read_bytes() == b"new"
    assert list(target.parent.iterdir()) == [target]


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("failing_step", ["block", "fsync", "replace"])
def test_a_failure_leaves_only_the_old_file(target, monkeypatch, error, failing_step):
    def raise_error(*args):
        raise error

    target.write_bytes(b"old")
    if failing_step != "block":
        monkeypatch.setattr(os, failing_step, raise_error)
    with pytest.raises(error), atomic_write(target) as file:
        file.write(raise_error() if failing_step == "block" else b"new")
    assert target.read_bytes() == b"old"
    assert list(target.parent.iterdir()) == [target]


def test_durable_syncs_the_file_before_the_rename_and_the_directory_after(target, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd), target.exists())))
    write_file(target, b"data")
    (file, renamed_first), (directory, renamed_second) = synced
    assert (file.st_size, renamed_first) == (4, False)
    assert (directory.st_ino, renamed_second) == (target.parent.stat().st_ino, True)
    write_file(target, b"data", durable=False)
    assert len(synced) == 2


def test_new_file_uses_umask_and_existing_file_keeps_its_mode(target):
    previous = os.umask(0o027)
    try:
        write_file(target, b"")
        assert stat.S_IMODE(target.stat().st_mode) == 0o640
        target.chmod(0o664)
        write_file(target, b"")
        assert stat.S_IMODE(target.stat().st_mode) == 0o664
    finally:
        os.umask(previous)


def test_symlink_is_followed_even_if_dangling(target):
    link = target.with_name("link")
    link.symlink_to(target.name)
    for data in b"first", b"second":
        write_file(link, data)
        assert link.is_symlink()
        assert target.read_bytes() == data


def test_maximum_length_file_name(target):
    path = target.with_name("n" * 255)
    write_file(path, b"data")
    assert path.read_bytes() == b"data"


def test_errors_name_the_target(target):
    with pytest.raises(FileNotFoundError, match=r"target/inner'"):
        write_file(target / "inner", b"")
    with pytest.raises(IsADirectoryError):
        write_file(target.parent, b"")


def test_a_pipe_is_written_in_place(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with ThreadPoolExecutor() as pool:
        received = pool.submit(pipe.read_bytes)
        write_file(pipe, b"data")
        assert received.result() == b"data"
    assert pipe.is_fifo()


def test_nested_writers_do_not_interleave(target):
    with atomic_write(target) as file:
        file.write(b"outer")
        write_file(target, b"inner")
    assert target.read_bytes() == b"outer"


def test_stale_temporary_files_are_removed_and_no_others(tmp_path, monkeypatch):
    disable_unnamed_files(monkeypatch)
    stale, live, foreign = (f".onnx-engine-{part}.tmp" for part in ("a" * 16, "b" * 16, "notes"))
    for name in stale, live, foreign:
        (tmp_path / name).touch()
    for name in stale, foreign:
        os.utime(tmp_path / name, (0, 0))
    write_file(tmp_path / "target", b"")
    assert set(os.listdir(tmp_path)) == {live, foreign, "target"}


def test_a_kill_leaves_the_old_file(tmp_path):
    target = tmp_path / "target"
    target.write_bytes(b"old")
    script = """
import os, signal, sys
from engine.atomic import atomic_write
with atomic_write(sys.argv[1]) as file:
    file.write(bytes(100_000))
    os.kill(os.getpid(), signal.SIGKILL)
"""
    child = subprocess.run([sys.executable, "-c", script, target], cwd=ROOT)
    assert child.returncode == -signal.SIGKILL
    assert target.read_bytes() == b"old"
    if supports_unnamed_files(tmp_path):
        assert list(tmp_path.iterdir()) == [target]


def test_concurrent_appends_do_not_interleave(tmp_path):
    records = [b"%04d" % index * 2000 + b"\n" for index in range(100)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda record: append_record(tmp_path / "log", record), records))
    assert sorted((tmp_path / "log").read_bytes().splitlines(keepends=True)) == records
