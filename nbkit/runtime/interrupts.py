"""Let a short piece of work finish before an interrupt takes effect."""

import _thread
import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def delayed(seconds: float) -> Iterator[None]:
    """Raise an interrupt at the end of the block, or after `seconds` if that is sooner. A second one is not delayed."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    timer = threading.Timer(seconds, _thread.interrupt_main)

    def on_interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, handler)
        timer.start()

    signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        timer.cancel()
    if timer.ident is not None:
        handler(signal.SIGINT, None)
