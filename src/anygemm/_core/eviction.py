"""Keeps a cache that threads share within its limit."""

from typing import Any


def make_room(cache: dict[Any, Any], limit: int) -> None:
    """Drop the oldest eighth of a full cache, so that listing its keys is seldom paid for."""
    if len(cache) >= limit:
        for key in list(cache)[: limit // 8 + 1]:
            cache.pop(key, None)
