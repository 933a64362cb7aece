"""Changes what the signals that end a command do, for the length of a block."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator

ENDING = {signal.SIGINT: "interrupted", signal.SIGTERM: "terminated", signal.SIGHUP: "hung up"}


@contextlib.contextmanager
def handled(numbers: Iterable[int], action: Callable[[int], None]) -> Iterator[None]:
    """What the parent ignores, as nohup does, stays ignored. Only the main thread gets signals."""
    with contextlib.ExitStack() as restore:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            if (previous := signal.getsignal(number)) != signal.SIG_IGN:
                restore.callback(signal.signal, number, previous)
                signal.signal(number, lambda number, _: action(number))
        yield


@contextlib.contextmanager
def remembered() -> Iterator[Callable[[], None]]:
    """Yields a function that raises again what a handler raised, as the end of the block does.

    Python drops an exception that is raised in a finaliser, and libraries drop others.
    """
    raised: list[BaseException] = []
    handlers = {n: handler for n in ENDING if callable(handler := signal.getsignal(n))}

    def remember(number: int) -> None:
        try:
            handlers[signal.Signals(number)](number, None)
        except BaseException as error:
            raised.append(error)
            raise

    def check() -> None:
        if raised:
            raise raised[0]

    with handled(handlers, remember):
        try:
            yield check
        finally:
            check()


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Puts off Python's handlers, for a library that can crash if one raises in its callbacks."""
    received: list[int] = []
    try:
        with handled([n for n in ENDING if callable(signal.getsignal(n))], received.append):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])
