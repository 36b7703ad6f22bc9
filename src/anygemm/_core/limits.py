"""The largest calls that are taken. Each limit is far above real use, and keeps compiling to seconds."""

MAX_RANK = 32
MAX_ELEMENTS = 1 << 58  # of the product, so that its size in bytes fits an int64
MAX_TERMS = 1 << 62  # of all its sums together
MAX_ARGUMENTS = 64
MAX_RESULTS = 32
MAX_K = 128  # of ops.topk
MAX_SPANS = 64  # of columns, that splits and joins cut the product or a result into

# These count each span, and each component of a complex value, apart.
MAX_OPERATIONS = 1024
MAX_FUNCTIONS = 128  # divisions, roots, exp and the like: each is dozens of instructions
MAX_WINDOWS = 160  # on the product, arrays and results: NVRTC nests a template for each, at most 200 deep


def check(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"epilogue has more than {limit} {what}")
