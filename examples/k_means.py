"""k-means. Each step finds every point's nearest centre, and stores no distances."""

import numpy as np

from anygemm import matmul, ops


def nearest_centres(points, centres):
    # The least |x - c|² is the greatest x·c - |c|²/2.
    return matmul(points, centres.T, bias=-0.5 * (centres**2).sum(1), epilogue=lambda z: ops.argmax(z, -1))


def k_means(points, count, most_steps=300):
    centres = points[:count].copy()
    labels = nearest_centres(points, centres)
    for _ in range(most_steps):
        sizes = np.bincount(labels, minlength=count)[:, None]
        sums = np.stack([np.bincount(labels, column, count) for column in points.T], axis=1)
        np.divide(sums, sizes, out=centres, where=sizes > 0)  # a centre with no points stays put
        earlier, labels = labels, nearest_centres(points, centres)
        if np.array_equal(labels, earlier):
            break
    return centres, labels


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    sources = 3 * rng.standard_normal((50, 24), np.float32)
    points = sources[rng.integers(0, 50, 5000)] + rng.standard_normal((5000, 24), np.float32)
    centres, labels = k_means(points, 50)
    print(f"mean squared distance to a centre: {((points - centres[labels]) ** 2).sum(1).mean():.1f}")
