"""Measures memory over many calls and shapes, and time and workspace as a product grows.

python tests/load/endurance.py memory [--device cuda] [--calls 1000000] [--shapes 10000]
python tests/load/endurance.py growth [--device cuda]
"""

import argparse
import gc
import os
import random
import statistics
import sys
import time
from pathlib import Path

import numpy as np

import anygemm
from anygemm._runtime import cache

MIB = 1 << 20
REPORTS = 10
# Peaks are compared, as memory rises until the call cache is full and starts again. Kernels that are
# first needed late add a little.
ALLOWED_GROWTH = 1.05


class Host:
    usual_size, largest_shape = 512, (96, 96, 96)
    step = 1  # of N and K

    def whole_numbers(self, *shape):
        return np.random.default_rng(shape).integers(-1, 2, shape, np.int8).astype(np.float32)

    def exact_product(self, a, b):
        return a.astype(float) @ b.astype(float)

    def rounded(self, x):
        return x

    def wait(self):
        pass

    def memory(self):
        gc.collect()
        return {"host": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")}


class Gpu(Host):
    usual_size, largest_shape = 4096, (384, 384, 4096)  # long sums take workspace
    step = 8  # ragged sizes would add a minute of compiling

    def __init__(self):
        import torch

        self.torch, self.wait = torch, torch.cuda.synchronize

    def whole_numbers(self, *shape):
        return self.torch.randint(-1, 2, shape, dtype=self.torch.bfloat16, device="cuda")

    def exact_product(self, a, b):
        return a.double() @ b.double()

    def rounded(self, x):
        return x.bfloat16()

    def memory(self):
        return super().memory() | {"PyTorch's pool": self.torch.cuda.memory_reserved()}

    def whole_card(self):
        free, total = self.torch.cuda.mem_get_info()
        return total - free


def memory(device, calls, shapes):
    """Visits each shape for a run of calls, and checks the last. Returns whether memory stayed flat."""
    most_m, most_n, most_k = device.largest_shape
    a, b, bias = (device.whole_numbers(*shape) for shape in ((most_m, most_k), (most_n, most_k), (most_n,)))
    counts = most_m, most_n // device.step, most_k // device.step
    samples, wrong, start = [], 0, time.perf_counter()
    for index, number in enumerate(random.Random(0).sample(range(np.prod(counts)), shapes), 1):
        m, n, k = (1 + int(size) for size in np.unravel_index(number, counts))
        n, k = n * device.step, k * device.step
        x, y = a[:m, :k], b[:n, :k].T
        expected, keywords = device.exact_product(x, y), {}
        if index % 4 == 1:
            expected, keywords = (
                (expected + bias[:n]).clip(0),
                {"bias": bias[:n], "epilogue": anygemm.ops.relu},
            )
        elif index % 4 == 2:
            keywords = {"out": anygemm.matmul(x, y)}
        for _ in range(calls // shapes):
            result = anygemm.matmul(x, y, **keywords)
        wrong += (result != device.rounded(expected)).sum()  # read later, so that no call waits for a GPU
        if index % max(1, shapes // (5 * REPORTS)) == 0:
            samples.append(device.memory())
        if index % (shapes // REPORTS) == 0:
            if wrong:
                raise AssertionError(f"{int(wrong)} elements are wrong")
            shown = samples[-1] | ({"whole card": device.whole_card()} if isinstance(device, Gpu) else {})
            sizes = ", ".join(f"{name} {size / MIB:.1f} MiB" for name, size in shown.items())
            done = f"{index} shapes, {index * (calls // shapes)} calls, {time.perf_counter() - start:.0f} s"
            print(f"{done}: {sizes}, {cache.compiled.total()} kernels compiled", flush=True)
    half, is_flat = len(samples) // 2, True
    for name in samples[0]:
        early, late = (max(sample[name] for sample in part) for part in (samples[:half], samples[half:]))
        print(f"{name}: peak {early / MIB:.1f} MiB in the first half, {late / MIB:.1f} MiB in the second")
        is_flat &= late <= ALLOWED_GROWTH * early
    return is_flat


def growth(device):
    """Times the usual size, and then ten times that in M, in N, in K and in all three."""
    usual_rate = None
    for factors in ((1, 1, 1), (10, 1, 1), (1, 10, 1), (1, 1, 10), (10, 10, 10)):
        m, n, k = (device.usual_size * factor for factor in factors)
        a, b = device.whole_numbers(m, k), device.whole_numbers(n, k).T
        plan = anygemm.plan(a, b)
        out, times, repeats = plan(a, b), [], max(1, 100 // int(np.prod(factors)))
        for _ in range(3):
            device.wait()
            start = time.perf_counter()
            for _ in range(repeats):
                plan(a, b, out=out)
            device.wait()
            times.append((time.perf_counter() - start) / repeats)
        seconds = statistics.median(times)
        rate = 2 * m * n * k / seconds
        usual_rate = usual_rate or rate
        print(
            f"{m}x{n}x{k}: {seconds * 1e3:.3f} ms, {rate / 1e9:.0f} GFLOP/s, {usual_rate / rate:.2f} of the "
            f"usual time for each operation, workspace {plan.workspace_bytes / MIB:.1f} MiB",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["memory", "growth"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--shapes", type=int, default=10_000)
    options = parser.parse_args()
    chosen = Gpu() if options.device == "cuda" else Host()
    if options.what == "growth":
        growth(chosen)
    elif not memory(chosen, options.calls, options.shapes):
        sys.exit("memory grew")
