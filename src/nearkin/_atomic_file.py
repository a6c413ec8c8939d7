"""Write files atomically, so that a failure at any point leaves the previous content intact."""

import os
import secrets
import shutil
import socket
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

SCRATCH_NAME_TEMPLATE, LOCK_FILE_NAME = ".nearkin-{}.tmp", "owner"

ACL_ATTRIBUTE = "system.posix_acl_access"


def check_writable(path: Path) -> None:
    """Raise ValueError if `path` cannot be a regular file. Call it before computing the content."""
    if path.exists() and not path.is_file():
        raise ValueError(f"Cannot write {path}: it is not a regular file. Specify a file name.")
    if not path.resolve().parent.is_dir():
        raise ValueError(f"Cannot write {path}: the directory {path.parent} does not exist. Create it first.")


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that atomically replaces `path` once it is complete and synced to disk."""
    check_writable(path)
    destination = path.resolve()  # Replace the target of a symbolic link, not the link.
    try:
        with create_scratch_directory(destination.parent) as directory:
            with (temporary_path := directory / "output").open("xb") as file:
                if destination.exists():
                    copy_permissions(destination, temporary_path)
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(destination)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def copy_permissions(source: Path, destination: Path) -> None:
    """Copy the owner, group, mode and Linux ACL of `source` to `destination`, as far as this process is permitted.

    If the group cannot be set, the group of `destination` gets no more access than other users have.
    """
    source_stat = source.stat()
    mode = stat.S_IMODE(source_stat.st_mode)
    if sys.platform == "linux":
        with suppress(OSError):  # `destination` may have inherited the directory's default ACL.
            os.removexattr(destination, ACL_ATTRIBUTE)
        with suppress(OSError):  # Most files have no ACL.
            os.setxattr(destination, ACL_ATTRIBUTE, os.getxattr(source, ACL_ATTRIBUTE))
    if sys.platform != "win32":
        # Two calls, because any member of a group can set the group, but only root can set the owner.
        for uid, gid in (-1, source_stat.st_gid), (source_stat.st_uid, -1):
            with suppress(OSError):
                os.chown(destination, uid, gid)
        if destination.stat().st_gid != source_stat.st_gid:
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    destination.chmod(mode)


@contextmanager
def create_scratch_directory(parent: Path) -> Iterator[Path]:
    """Yield a new directory in `parent`, and remove it on exit.

    Unlike a `tempfile.TemporaryDirectory`, it is also removed if the process is killed: by the next call with the same
    `parent`. A lock file marks it as in use. That file holds the host name, since other hosts may not see the lock.
    """
    for existing_directory in parent.glob(SCRATCH_NAME_TEMPLATE.format("*")):
        with suppress(OSError):
            _remove_if_stale(existing_directory)
    directory = parent / SCRATCH_NAME_TEMPLATE.format(secrets.token_hex(6))
    directory.mkdir(0o777 if sys.platform == "win32" else 0o700)  # On Windows, a file moved out would stay private.
    try:
        with (directory / LOCK_FILE_NAME).open("xb", buffering=0) as lock_file:
            with suppress(OSError):  # If locking fails, no host name is written, so the directory is never stale.
                _acquire_lock(lock_file)
                lock_file.write(socket.gethostname().encode())
            yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _remove_if_stale(directory: Path) -> None:
    """Remove a scratch `directory` that a process on this host created. Raise OSError if it is still in use."""
    if directory.is_symlink() or not (directory / LOCK_FILE_NAME).is_file():
        return
    with (directory / LOCK_FILE_NAME).open("r+b") as lock_file:
        if lock_file.read() != socket.gethostname().encode():
            return
        _acquire_lock(lock_file)
    (directory / LOCK_FILE_NAME).unlink()
    shutil.rmtree(directory)


def _acquire_lock(file: BinaryIO) -> None:
    """Lock `file` until it is closed. Windows needs no lock, because it cannot delete an open file."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
