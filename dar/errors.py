"""Errors that a user can mend. Each message names the cause and the fix."""

from collections.abc import Iterable


class DARError(Exception):
    """Base of every error that `dar` raises on purpose."""


class InputError(DARError, ValueError):
    """A bad value, argument or file."""


class UnsupportedError(DARError):
    """A model, machine or combination of features that cannot work."""


class NotAppliedError(DARError, RuntimeError):
    """DAR should have acted in a forward pass and could not."""


class NonFiniteError(DARError, FloatingPointError):
    """Denoising overflowed, so the picture would be black."""

    def __init__(self, dtype: object) -> None:
        super().__init__(
            f"The latents hold NaN or infinity after denoising in {dtype}. "
            "float16 overflows easily: use bfloat16 (--dtype bfloat16) or float32."
        )


def bullets(lines: Iterable[object]) -> str:
    """Several problems in one message."""
    return "".join(f"\n  - {line}" for line in lines)
