"""One small, ragged run of each family of GPU kernels, for compute-sanitizer. It prints each algorithm."""

from concurrent.futures import ThreadPoolExecutor

import torch

from anygemm import formats, ops, plan, quantize

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn


def ones(*shape, dtype=BF16):
    return torch.ones(shape, device="cuda").to(dtype)


def nt(m, n, k, dtype=BF16, b_dtype=None):
    return ones(m, k, dtype=dtype), ones(n, k, dtype=b_dtype or dtype).T


def gated(z, before):
    gate, up = ops.split(z)
    y = gate * up * before
    return y, ops.sum(y, axis=-2), ops.max(y, axis=-1)


def ranked(z):
    return (*ops.topk(z, 5), ops.argmin(z, -1), ops.logsumexp(z, -1))


def small(format, *shape):
    return quantize(ones(*shape), format)


def reordered(k, n):
    words, scales = ones(k // 8, n, dtype=torch.int32), ones(k // 32, n)
    zeros = ones(k // 32, n // 8, dtype=torch.int32)
    return formats.from_gptq(words, zeros, scales, torch.arange(k, device="cuda") % (k // 32))


def cases():
    """A word of the algorithm's name, the arrays, and the keywords."""
    ends = torch.tensor([0, 70, 201], device="cuda")
    single = torch.float32
    return [
        ("cooperative", nt(300, 264, 136), {"bias": ones(264), "c": ones(300, 264)}),
        ("pingpong", (ones(3, 72, 136).mT, ones(3, 72, 200)), {}),
        ("cluster=2x2", nt(300, 520, 136), {}),
        ("-k", nt(70, 136, 4104), {}),
        ("hopper", nt(131, 133, 135), {"c": ones(131, 133)}),
        ("hopper", nt(130, 272, 72), {"epilogue": gated, "args": (ones(130, 136),)}),
        ("hopper", (ones(130, 144, dtype=torch.int8), ones(144, 77, dtype=torch.int8)), {}),
        ("hopper", nt(130, 136, 144, E4M3), {"out_dtype": "bfloat16"}),
        ("converting", nt(9, 136, 144, BF16, torch.int8), {}),
        ("hopper", nt(130, 70, 301, single), {"precision": "split"}),
        ("hopper", nt(130, 72, 68, single), {"precision": "tf32"}),
        ("hopper", (ones(230, 72), ones(3, 72, 136), ends), {"bias": ones(3, 136)}),
        ("hopper", (ones(230, 72).T, ones(230, 136), ends), {}),
        ("pingpong", nt(1100, 5003, 40), {"epilogue": ranked}),
        ("cuda:tiled", nt(30, 301, 40, single), {"epilogue": ranked}),
        ("cuda:tiled", (ones(230, 9, dtype=single), ones(3, 9, 35, dtype=single), ends), {}),
        ("cuda:tiled-128", nt(130, 131, 35, single), {}),
        ("cuda:tiled-32-split", nt(20, 21, 701, single), {}),
        ("cuda:skinny", nt(3, 67, 264), {}),
        ("cuda:skinny", (ones(1, 301), ones(301, 136)), {}),
        ("cuda:skinny-split", nt(2, 3, 40001, single), {}),
        ("cuda:tiny", (ones(301, 3, 3, dtype=single), ones(301, 3, 3, dtype=single)), {}),
        ("cuda:quantised", (ones(3, 272), small("nvfp4", 272, 37)), {}),
        ("cuda:quantised", (ones(90, 96), small("int8", 3, 96, 21), ends), {}),
        ("cuda:tiled", (ones(40, 77, dtype=single), small("nf4", 77, 37)), {}),
        ("decoding", (ones(3, 96), reordered(96, 40)), {}),
        ("-k", (ones(5, 4104), small("int4", 4104, 133)), {}),
        ("decoding", (ones(301, 200), small("mxfp4", 200, 288)), {"epilogue": gated, "args": (ones(144),)}),
        ("decoding", (ones(230, 72), small("fp8", 3, 72, 131), ends), {"bias": ones(3, 131)}),
        ("fp8", (ones(301, 333, dtype=single), small("int4", 333, 261)), {"precision": "fp8"}),
        ("int8", (ones(230, 200, dtype=single), small("int8", 3, 200, 131), ends), {"precision": "int8"}),
        ("cublaslt", nt(130, 131, 35, single), {"epilogue": ops.gelu}),
    ]


def prepared(case):
    word, arrays, keywords = case
    name = next(name for name in plan(*arrays, **keywords).algorithms if word in name)
    return plan(*arrays, algorithm=name, **keywords)


def main():
    listed = cases()
    with ThreadPoolExecutor(8) as pool:
        plans = list(pool.map(prepared, listed))
    for planned, (_, arrays, keywords) in zip(plans, listed, strict=True):
        planned(*arrays, **{name: keywords[name] for name in ("c", "bias", "args") if name in keywords})
        torch.cuda.synchronize()
        print(planned.algorithm, flush=True)


if __name__ == "__main__":
    main()
