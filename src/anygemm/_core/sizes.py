"""Whole-number arithmetic on sizes and addresses."""

from __future__ import annotations


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def bucket(size: int) -> int:
    """The least of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on that is no less than `size`."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power


def even_block(count: int, limit: int, multiple: int = 1) -> int:
    """A block size, a multiple of `multiple` and about `limit` at most, that leaves no small last block."""
    limit = max(multiple, limit - limit % multiple)
    return round_up(ceil_div(count, ceil_div(count, limit)), multiple)
