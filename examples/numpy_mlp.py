"""Trains a two-layer network on two spirals, with NumPy and anygemm alone."""

import numpy as np

from anygemm import linear, linear_backward, ops

rng = np.random.default_rng(0)
labels = rng.integers(2, size=(512, 1))
radius = rng.uniform(0.3, 2.0, labels.shape)
angle = 2.5 * radius + np.pi * labels
points = np.hstack([radius * np.cos(angle), radius * np.sin(angle)]).astype(np.float32)

w1, b1 = rng.standard_normal((64, 2), np.float32), rng.standard_normal(64, np.float32)
w2, b2 = np.zeros((1, 64), np.float32), np.zeros(1, np.float32)

for _ in range(1500):
    hidden = linear(points, w1, b1, epilogue=ops.relu)
    chance = linear(hidden, w2, b2, epilogue=ops.sigmoid)
    # The gradient of the cross-entropy, times minus the learning rate: accumulating it is the update.
    step = (0.3 * (labels - chance) / len(labels)).astype(np.float32)
    dhidden, _, _ = linear_backward(step, hidden, w2, out=(None, w2, b2), accumulate=True)
    dhidden[hidden == 0] = 0
    linear_backward(dhidden, points, w1, needs=(False, True, True), out=(None, w1, b1), accumulate=True)

accuracy = np.mean((chance > 0.5) == labels)
print(f"accuracy: {accuracy:.3f}")
