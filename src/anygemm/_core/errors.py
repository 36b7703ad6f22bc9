"""The one exception of our own."""


class UnsupportedError(RuntimeError):
    """A named engine declined the problem, or a library that the device needs is missing."""

    __module__ = "anygemm"
