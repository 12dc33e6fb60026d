"""Errors whose message is one line for the user: the cause, then the remedy."""

from .redaction import redact


class InputError(ValueError):
    """A setting or an input that stops the whole job."""

    def __init__(self, *arguments: object) -> None:
        # Messages quote what the user gave, and any of that may be a signed URL.
        super().__init__(*(redact(each) if isinstance(each, str) else each for each in arguments))


class SlideError(InputError):
    """One slide cannot be used. A job carries on with the others."""


def one_line(error: BaseException) -> str:
    """The first line of a library's message, for use inside ours."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return next(iter(text.strip().splitlines()), type(error).__name__)


class StoppedError(Exception):
    """A signal ended the training, which is saved."""

    def __init__(self, step: int, steps: int, signal: int) -> None:
        super().__init__(f"stopped and saved at step {step:,} of {steps:,}; the same command resumes it")
        self.signal = signal
