"""Our own exceptions."""


class UnsupportedError(RuntimeError):
    """A named engine declined the problem, or a library that the device needs is missing."""

    __module__ = "anygemm"


class CompileError(RuntimeError):
    """One kernel could not be compiled for the device. Another algorithm's may be."""
