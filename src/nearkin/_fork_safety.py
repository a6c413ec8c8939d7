"""Prevent polars from deadlocking in a forked process.

A forked child inherits the state of polars' thread pool but not its threads, and cannot restart them. The child
therefore sends its polars calls to a worker subprocess, which it starts on first use.
"""

import logging
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

# polars imports this module, which fails once the main thread has exited. Another thread may first import polars then.
with suppress(RuntimeError):
    import concurrent.futures.thread  # noqa: F401


_SPAWN_HINT = 'Start workers with spawn, as in multiprocessing.get_context("spawn").Pool().'

_pool_started_before_fork = _is_pool_broken = False
_worker: Any = None
_worker_lock = threading.Lock()


def _detect_polars_threads() -> None:
    """Record whether polars has started its thread pool. If threads cannot be listed, assume that importing it did."""
    global _pool_started_before_fork
    task_directory, prefix = Path("/proc/self/task"), os.environ.get("POLARS_THREAD_NAME", "polars")
    is_imported, thread_names = "polars" in sys.modules, []
    for name_path in task_directory.glob("*/comm") if is_imported else ():
        with suppress(OSError):  # The thread has just exited.
            thread_names.append(name_path.read_bytes().strip())
    # Linux truncates a thread's name to 15 bytes.
    _pool_started_before_fork = os.fsencode(f"{prefix}-0")[:15] in thread_names or (is_imported and not thread_names)


def _reset_after_fork() -> None:
    global _is_pool_broken, _worker, _worker_lock
    _is_pool_broken, _worker, _worker_lock = _is_pool_broken or _pool_started_before_fork, None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_detect_polars_threads, after_in_child=_reset_after_fork)


def would_polars_deadlock() -> bool:
    """Return whether this process was forked after polars had started its thread pool."""
    return _is_pool_broken


def require_polars(task: str) -> None:
    """Raise RuntimeError if polars would deadlock in this process. `task` names the operation in the message."""
    if _is_pool_broken:
        raise RuntimeError(
            f"{task} requires polars, which would deadlock in a process forked after polars was used. {_SPAWN_HINT}"
        )


def call_with_polars[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Return `function(*arguments)`, computed in the worker subprocess if polars would deadlock in this process.

    `arguments` and the result must be picklable and must contain no polars objects.
    """
    if not _is_pool_broken:
        return function(*arguments)
    with _worker_lock:
        result, error, log_records = _call_worker((function, arguments))
    for level, message, message_arguments in log_records:
        logging.getLogger("nearkin").log(level, message, *message_arguments)
    if error is not None:
        raise error
    return result


def _call_worker(request: Any) -> Any:
    """Send `request` to the worker subprocess, starting it if necessary, and return its response."""
    import pickle
    from subprocess import PIPE, Popen

    global _worker
    try:
        if _worker is None:  # Not `multiprocessing`, whose daemonic processes cannot have children.
            script = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve_requests; serve_requests()"
            command = [sys.executable, "-c", script, *map(str, sys.path)]
            _worker = Popen(command, stdin=PIPE, stdout=PIPE, start_new_session=True)
        pickle.dump(request, _worker.stdin)
        _worker.stdin.flush()
        return pickle.load(_worker.stdout)
    except BaseException as error:
        if _worker is not None:  # Otherwise its pending response would be read as that of the next request.
            _worker.kill()
            _worker = None
        if isinstance(error, BrokenPipeError | FileNotFoundError | EOFError | pickle.UnpicklingError):
            message = f"This forked process could not run polars in a subprocess ({error}). {_SPAWN_HINT}"
            raise RuntimeError(message) from error
        raise


def serve_requests() -> None:
    """Execute pickled calls from stdin, and pickle each (result, error, log records) to stdout, until end of file."""
    import pickle
    from logging.handlers import BufferingHandler

    log_handler = BufferingHandler(sys.maxsize)
    logging.getLogger("nearkin").addHandler(log_handler)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, arguments = pickle.load(sys.stdin.buffer)
        result = error = None
        try:
            result = function(*arguments)
        except Exception as exception:
            error = exception
        log_records = [(record.levelno, record.msg, record.args) for record in log_handler.buffer]
        pickle.dump((result, error, log_records), sys.stdout.buffer)
        sys.stdout.buffer.flush()
        log_handler.flush()
