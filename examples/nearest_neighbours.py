"""Each point's ten nearest other points, by exact search. The matrix of distances is never stored."""

import numpy as np

from anygemm import epilogue, matmul, ops


@epilogue
def ten_nearest_others(z):
    row, column = ops.indices(z)
    return ops.topk(ops.where(row == column, np.inf, z), 10, largest=False)


def search(points):
    # |x - y|² is |x|² + |y|² - 2x·y. The first term changes no row's order, so it is added last.
    squares = (points**2).sum(1)
    rest, neighbours = matmul(points, points.T, alpha=-2, bias=squares, epilogue=ten_nearest_others)
    return np.sqrt(np.maximum(squares[:, None] + rest, 0)), neighbours


if __name__ == "__main__":
    points = np.random.default_rng(0).standard_normal((1000, 24), np.float32)
    distances, neighbours = search(points)
    print(f"nearest to point 0: {neighbours[0]}, from {distances[0, 0]:.2f} to {distances[0, -1]:.2f} away")
