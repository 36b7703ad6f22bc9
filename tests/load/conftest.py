from cpu.conftest import threads

__all__ = ["threads"]
