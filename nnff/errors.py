"""Errors that the user can fix. The command line shows them without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Invalid data or settings. The message gives the location, cause and remedy."""


class DivergenceError(RuntimeError):
    """The parameters or the errors of a training run grew without bound."""


class RankError(RuntimeError):
    """Another process of a distributed run has exited or is unreachable."""


class ExtrapolationWarning(UserWarning):
    """A structure lies outside the training data of the model."""


@contextmanager
def translate_exceptions(problem: str, remedy: str) -> Iterator[None]:
    """Raise any exception as `InputError`, for libraries with no class of their own."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{problem} ({error}). {remedy}") from error
