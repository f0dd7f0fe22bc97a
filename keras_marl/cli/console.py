"""What all commands share: a quiet start, errors without tracebacks, and tables."""

import contextlib
import difflib
import os
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click

_USERS_ERRORS = (ValueError, TypeError, OSError, MemoryError)
_ENV_METHODS = ("reset", "step", "observe")


class Commands(click.Group):
    """Commands in the order of their use, whose errors are one message."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        name = args[0]
        if name not in self.commands and not name.startswith("-") and not ctx.resilient_parsing:
            nearest = difflib.get_close_matches(name.lower(), self.commands, n=1, cutoff=0)
            ctx.fail(f"No such command {name!r}. Did you mean {nearest[0]!r}?")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if ctx.params["traceback"]:
            return super().invoke(ctx)
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except Exception as error:
            if not _is_a_mistake(error):
                raise
            bare = isinstance(error, OSError) and not error.filename and error.strerror
            raise click.ClickException(bare or str(error)) from None


def load_tensorflow() -> None:
    """Imports TensorFlow without its start-up messages, and lets `module:function` be local."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if "tensorflow" in sys.modules:
        return
    # Whoever sets the level to 0 or 1 wants the messages.
    wanted = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") in ("0", "1")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if sys.platform == "linux" and not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # or pygame complains as it looks for one
    with contextlib.nullcontext() if wanted else _stderr_only_on_error():
        import numpy as np

        from keras_marl import backend

        # The first compilation announces itself too.
        backend.compile(lambda x: x + 1)(np.float32(0))


def show_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())


def estimate_text(estimate: Mapping[str, float | None] | None) -> str:
    """Such as `-12.31 [-13.02, -11.58]`."""
    if not estimate or estimate["mean"] is None:
        return "-"
    places = 2 if max(abs(x or 0) for x in estimate.values()) >= 10 else 3
    mean, low, high = (x if x is None else f"{x:z,.{places}f}" for x in estimate.values())
    return f"{mean}" if low is None else f"{mean} [{low}, {high}]"


def _is_a_mistake(error: Exception) -> bool:
    """Whether its message is enough. A fault in a running env needs its traceback."""
    # Such as an env's missing package; told by name, so that `--help` imports nothing.
    if isinstance(error, ImportError) or type(error).__module__ == "gymnasium.error":
        return True
    return isinstance(error, _USERS_ERRORS) and not any(
        frame.f_code.co_name in _ENV_METHODS
        and not frame.f_globals.get("__name__", "").startswith("keras_marl.")
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


@contextlib.contextmanager
def _stderr_only_on_error() -> Iterator[None]:
    """Works on the file descriptor, since the messages come from C++ before any level is read."""
    with tempfile.TemporaryFile() as held:
        sys.stderr.flush()
        original = os.dup(2)
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            held.seek(0)
            os.write(original, held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)


def _show_warning(message: Any, *details: Any, **more: Any) -> None:
    click.echo(f"Warning: {message}", err=True)
