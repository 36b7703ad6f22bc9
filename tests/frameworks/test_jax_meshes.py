"""Values and gradients on two devices, which takes a process of its own."""

import pytest
from load.support import run

pytest.importorskip("jax")

SCRIPT = """
    import jax, jax.numpy as jnp
    from jax.sharding import AxisType, PartitionSpec as P

    values = [np.random.default_rng(0).standard_normal(shape, "f") for shape in ((4, 8), (8, 6), (6,))]
    ours = lambda a, b, bias: anygemm.matmul(a, b, bias=bias, alpha=0.5, epilogue=anygemm.ops.tanh)
    theirs = lambda a, b, bias: jnp.tanh(0.5 * a @ b + bias)

    def results(layer, arrays):
        return jax.value_and_grad(lambda *arrays: (layer(*arrays) ** 2).sum(), (0, 1, 2))(*arrays)

    def compare(found):
        for x, y in zip(jax.tree.leaves(found), expected, strict=True):
            np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5)

    expected = jax.tree.leaves(jax.jit(lambda *arrays: results(theirs, arrays))(*values))
    by_rows = AxisType.Auto, (P("x"), P(), P()), P("x")
    by_columns = AxisType.Explicit, (P(), P(None, "x"), P("x")), P(None, "x")
    for kind, specs, result in (by_rows, by_columns):
        with jax.set_mesh(jax.make_mesh((2,), ("x",), (kind,))):
            arrays = [jax.device_put(x, spec) for x, spec in zip(values, specs)]
            by_hand = jax.shard_map(ours, in_specs=specs, out_specs=result)
            for layer in (ours, by_hand):
                compare(jax.jit(lambda *arrays: results(layer, arrays))(*arrays))
            np.testing.assert_allclose(by_hand(*arrays), ours(*arrays), rtol=1e-5)

    a, b, _ = values
    rows = jax.device_put(a, jax.NamedSharding(jax.make_mesh((2,), ("x",), (AxisType.Auto,)), P("x")))
    by_packed, by_plan = anygemm.matmul(rows, anygemm.pack(b)), anygemm.plan(rows, b)(rows, b)
    for found in (by_packed, by_plan, anygemm.matmul(b.T, rows.T).T):
        np.testing.assert_allclose(found, a.astype(float) @ b, rtol=1e-4, atol=1e-5)
    print(jax.device_count())
"""


def test_sharded_operands_and_shard_map():
    assert run(SCRIPT, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=2) == "2"
