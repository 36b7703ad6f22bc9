"""Code that moves lanes between vectors. A `group` is that many neighbouring lanes, which move together."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from ...._runtime.ir import Value


def _grouped(indices: Iterable[int], group: int) -> list[int]:
    return [index * group + lane for index in indices for lane in range(group)]


def interleave(vectors: Sequence[Value], group: int = 1) -> Value:
    """The first group of each vector, then the second of each, and so on. Their count is a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    first, second = interleave(vectors[:half], group), interleave(vectors[half:], group)
    groups = vectors[0].lanes // group
    order = (index + side * groups for index in range(groups) for side in (0, 1))
    return first.shuffle(_grouped(order, group * half), second)


def deal(vector: Value, count: int, group: int = 1) -> list[Value]:
    """Undoes `interleave`, for any count of vectors."""
    groups = vector.lanes // group
    return [vector.shuffle(_grouped(range(start, groups, count), group)) for start in range(count)]


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square of groups, by the shuffles that hardware has: within 16-byte blocks, and of them."""
    count = len(rows)
    group, per_block = rows[0].lanes // count, max(1, min(count, 16 * count // rows[0].type.size))

    def mix(rows: Sequence[Value], distance: int, low: list[int], shift: int) -> list[Value]:
        mixed = list(rows)
        for top in (row for row in range(count) if not row & distance):
            for row, order in ((top, low), (top + distance, [index + shift for index in low])):
                mixed[row] = rows[top].shuffle(_grouped(order, group), rows[top + distance])
        return mixed

    # Repeated unpacking transposes each block.
    unpack = [i - i % per_block + i % per_block // 2 + i % 2 * count for i in range(count)]
    distance = per_block // 2
    while distance:
        rows, distance = mix(rows, distance, unpack, per_block // 2), distance // 2
    # Repeatedly parting even blocks from odd ones puts the blocks in place.
    evens = _grouped(range(0, 2 * count // per_block, 2), per_block)
    distance = per_block
    while distance < count:
        rows, distance = mix(rows, distance, evens, per_block), distance * 2
    return list(rows)


def fold(vector: Value, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
    """Combine the two halves of a vector until `lanes` are left."""
    while vector.lanes > lanes:
        half = vector.lanes // 2
        vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector
