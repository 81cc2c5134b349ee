"""What the commands print: results on standard output, and all else on standard error."""

import contextlib
import signal
import sys
from collections.abc import Iterator

import typer
from rich.console import Console

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str, style: str | None = None) -> None:
    """Prints one line, whatever characters a file or its name has put into it."""
    line = "".join(x if x.isprintable() else repr(x)[1:-1] for x in message)
    console.print(line, style=style)


def show(text: str) -> None:
    """Prints a result, even where standard output cannot encode all of it."""
    encoding = sys.stdout.encoding or "utf-8"
    if encoding.lower() != "utf-8":
        text = text.replace("µ", "u").replace("×", "x").replace("…", "~")
    print(text.encode(encoding, "replace").decode(encoding))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@contextlib.contextmanager
def sure_interruption() -> Iterator[None]:
    """Raises KeyboardInterrupt on Ctrl-C or SIGTERM, at the latest when the block ends.

    One that is raised in a callback, such as JAX's for the garbage collector, gets dropped.
    """
    received = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    handlers = {
        number: signal.signal(number, interrupt)
        for number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(number) is not signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:
        raise KeyboardInterrupt


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Turns an error in the user's input into one line and the exit status 2."""
    try:
        yield
    except BrokenPipeError:
        raise
    except (ValueError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        say(f"error: {message}", "red")
        raise typer.Exit(2) from None
