"""Families of shapes. Each draws those of `a` and `b`, and the summed batch axes, from a `random.Random`."""


def _around(*edges):
    return lambda random: random.choice(edges) + random.choice((-1, 0, 1))


def _among(*sizes):
    return lambda random: random.choice(sizes)


def _between(low, high, step=1):
    return lambda random: random.randrange(low, high + 1, step)


def _either(*draws):
    return lambda random: random.choice(draws)(random)


_TILE_EDGES = _either(_around(2, 8, 16, 32, 48, 64, 128, 192, 256, 384), _between(1, 400))
_DEPTHS = _either(_around(2, 4, 16, 32, 64, 128, 256, 512, 1024), _between(1, 700))
_ALIGNED = _among(32, 64, 96, 128, 160, 256, 288, 384, 544)
_SMALL = _among(1, 2, 3, 5, 17, 40, 70)
_TINY = _among(1, 2, 3, 4, 5, 8, 16, 17)
_TOKENS = _either(_between(1, 4), _between(1, 17), _around(16, 32, 64, 128, 256), _between(1, 700))
_LAYER_DEPTHS = _either(_between(128, 1536, 128), _between(32, 1024, 32), _between(1, 700), _among(256, 2880))


def _few(random):
    return random.choice([0, 0, 0, 3, 4])


def _batched(matrices, m, n, k):
    def draw(random):
        count, rows, columns, depth = (size(random) for size in (matrices, m, n, k))
        batch = {0: (), 4: (2, 2)}.get(count, (count,))
        return (*batch, rows, depth), (*batch, depth, columns), ()

    return draw


def _ranks(random):
    """Vectors, broadcast and summed batch axes, and empty sizes."""
    batch = [random.randint(1, 4) for _ in range(random.choice([0, 1, 1, 2, 2, 3, 3, 5]))]
    sizes = [*batch, *((_SMALL if len(batch) < 5 else _TINY)(random) for _ in "mnk")]
    if random.random() < 1 / 8:
        sizes[random.randrange(len(sizes))] = 0
    *batch, m, n, k = sizes

    def operand(matrix):
        if random.random() < 1 / 6:
            return (k,)
        kept = batch[random.choice([0, 0, 1, 3]) :]
        return (*(random.choice([size, size, 1]) for size in kept), *matrix)

    a, b = operand((m, k)), operand((k, n))
    rank = max(len(a), len(b), 2) - 2
    return a, b, tuple(axis - rank * random.randrange(2) for axis in range(rank) if random.random() < 1 / 3)


_ONE = _among(0)
SHAPES = {
    "tiles": _batched(_few, _TILE_EDGES, _TILE_EDGES, _DEPTHS),
    "aligned": _batched(_few, lambda random: _TILE_EDGES(random) + 128, _ALIGNED, _ALIGNED),
    "skinny": _batched(_ONE, _around(2, 5, 8, 16, 32, 64), _around(8, 128, 1024), _around(32, 256, 2048)),
    "decode": _batched(_ONE, _around(2, 8, 16, 32, 64), _ALIGNED, lambda random: 4 * _ALIGNED(random)),
    "narrow": _batched(_ONE, _around(8, 128, 1024), _around(2, 8), _around(32, 256, 2048)),
    "long": _batched(_ONE, _around(2, 16, 128), _around(2, 16, 128), _around(4096, 12000, 33024)),
    "tiny": _batched(_around(2, 32, 256, 3000), _TINY, _TINY, _TINY),
    "ranks": _ranks,
}
# The stress run has the time for these too. The last two fill an H100 more than once.
MORE_SHAPES = {
    "small": _batched(_few, _between(1, 80), _between(1, 80), _between(1, 150)),
    "vectors": _batched(_few, _between(1, 300), _between(16, 300, 16), _between(16, 300, 16)),
    "layers": _batched(_few, _TOKENS, _either(_ALIGNED, _between(1, 600)), _LAYER_DEPTHS),
    "many": _batched(_between(130, 700), _between(1, 40), _between(8, 40, 8), _between(8, 80, 8)),
    "waves": _batched(_ONE, _between(1000, 2400), _between(1000, 1600, 8), _between(8, 640, 8)),
}
