"""One sweep at a time writes to a results folder."""

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import filelock
import psutil

from scalesweep.analysis.record.folder import Folder
from scalesweep.trainables.vocabulary.errors import InputError

_NAME = ".lock"
_LEASE_SECONDS = 60


class Unwritable(InputError):
    pass


@contextlib.contextmanager
def hold(folder: Folder) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(Path(folder.path, _NAME), 0) if folder.is_local else _lease(folder))
        except (BlockingIOError, filelock.Timeout):
            raise InputError(f"Another sweep is writing to {folder}. Wait for it, or give another --out.") from None
        except OSError as error:
            raise Unwritable(f"{folder} cannot be written: {error.strerror or error}. Give another --out.") from None
        yield


@contextlib.contextmanager
def _lease(folder: Folder) -> Iterator[None]:
    """An object store has no locks, so the holder renews a file that lapses when it dies."""
    me = [socket.gethostname(), os.getpid()]
    if folder.has(_NAME):
        machine, pid, renewed = json.loads(folder.read(_NAME))
        if time.time() - renewed < _LEASE_SECONDS and (machine != me[0] or psutil.pid_exists(pid)):
            raise BlockingIOError
    folder.write(_NAME, json.dumps([*me, time.time()]).encode())
    time.sleep(0.5)  # of two that began together, the later write stands
    if json.loads(folder.read(_NAME))[:2] != me:
        raise BlockingIOError
    released = threading.Event()

    def renew() -> None:
        while not released.wait(_LEASE_SECONDS / 3):
            with contextlib.suppress(OSError):
                folder.write(_NAME, json.dumps([*me, time.time()]).encode())

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        with contextlib.suppress(OSError):
            folder.delete(_NAME)
