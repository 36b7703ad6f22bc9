"""Whole-number arithmetic on sizes and addresses."""

from __future__ import annotations


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
