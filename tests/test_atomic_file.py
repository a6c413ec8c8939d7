import os
import stat
import struct
import subprocess
import sys

import pytest

from nearkin._atomic_file import open_atomic

KILLED_WRITER_SCRIPT = """
import os, sys, pathlib, polars
from nearkin.io.write import write_table

def generate_batches():
    yield polars.DataFrame({"a": [1]})
    os._exit(9)

write_table(generate_batches(), pathlib.Path(sys.argv[1]))
"""


def test_open_atomic_removes_stale_scratch_directories(tmp_path):
    for name in "a.csv", "b.parquet":
        assert subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT, tmp_path / name]).returncode == 9
        assert any(tmp_path.iterdir())
    with open_atomic(tmp_path / "c") as file:
        file.write(b"new")
    assert [path.name for path in tmp_path.iterdir()] == ["c"]


def test_open_atomic_keeps_active_and_unrelated_directories(tmp_path):
    (unrelated_directory := tmp_path / ".nearkin-unrelated.tmp").mkdir()
    with open_atomic(tmp_path / "a") as outer_file:
        outer_file.write(b"outer")
        with open_atomic(tmp_path / "a") as inner_file:
            inner_file.write(b"inner")
    assert (tmp_path / "a").read_bytes() == b"outer"
    assert {*tmp_path.iterdir()} == {unrelated_directory, tmp_path / "a"}


requires_root = pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="changes a file's owner")


def create_file(path, mode):
    path.write_bytes(b"old")
    os.chown(path, 1234, 4321)
    path.chmod(mode)
    return path


def replace_and_get_permissions(path):
    with open_atomic(path) as file:
        file.write(b"new")
    file_stat = path.stat()
    return file_stat.st_uid, file_stat.st_gid, stat.S_IMODE(file_stat.st_mode)


@requires_root
def test_open_atomic_preserves_owner_group_and_mode(tmp_path):
    assert replace_and_get_permissions(create_file(tmp_path / "a", 0o640)) == (1234, 4321, 0o640)


@requires_root
@pytest.mark.parametrize(("is_group_member", "expected"), [(True, (0, 4321, 0o664)), (False, (0, 0, 0o644))])
def test_unprivileged_open_atomic_grants_no_access_to_another_group(tmp_path, monkeypatch, is_group_member, expected):
    path, chown = create_file(tmp_path / "a", 0o664), os.chown

    def chown_without_privilege(path, uid, gid):
        if uid != -1 or not is_group_member:
            raise PermissionError
        chown(path, uid, gid)

    monkeypatch.setattr(os, "chown", chown_without_privilege)
    assert replace_and_get_permissions(path) == expected


def set_acl(path, attribute):
    """Let user 1234 read, and deny the owning group. Entries are (tag, permissions, ID), as in linux/posix_acl.h."""
    entries = [(0x01, 7, -1), (0x02, 4, 1234), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]
    try:
        os.setxattr(path, attribute, struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries))
    except AttributeError, OSError:
        pytest.skip("requires POSIX ACLs")


def test_open_atomic_preserves_acl(tmp_path):
    (path := tmp_path / "a").touch()
    set_acl(path, "system.posix_acl_access")
    expected = os.getxattr(path, "system.posix_acl_access")
    replace_and_get_permissions(path)
    assert os.getxattr(path, "system.posix_acl_access") == expected


def test_open_atomic_does_not_inherit_default_acl(tmp_path):
    (path := tmp_path / "a").touch()
    set_acl(tmp_path, "system.posix_acl_default")
    replace_and_get_permissions(path)
    assert "system.posix_acl_access" not in os.listxattr(path)
