"""Holds Ctrl-C and SIGTERM back while Ray starts. Stopped half-way, it would leave its agents running."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from unittest import mock


@contextlib.contextmanager
def held() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived: list[int] = []
    handlers = {
        each: signal.signal(each, lambda number, _: arrived.append(number)) for each in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        with mock.patch("ray._private.utils.set_sigterm_handler"):  # Ray's own would exit without a word
            yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if arrived:
            signal.raise_signal(arrived[0])
