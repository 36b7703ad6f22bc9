"""What each of two gloo ranks runs: python -m training.two_ranks RANK STORE_FILE"""

import copy
import importlib.util
import itertools
import sys

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.nn import functional as F

from anygemm import linear_backward, matmul, ops
from anygemm.torch import accelerate
from anygemm.torch._fused_loss import head

from .support import as_tuple, assert_close, randn, with_gradients


def swiglu(z):
    gate, up = ops.split(z)
    return ops.silu(gate) * up, ops.sum(z, axis=-2)


def ranked(z):
    row, column = ops.indices(z)
    return ops.topk(z + row * column, 2)[0], ops.logsumexp(z, -1)


def ranked_in_torch(z):
    return (z + torch.arange(5)[:, None] * torch.arange(6)).topk(2).values, z.logsumexp(-1)


EPILOGUES = {
    ops.tanh: torch.tanh,
    ranked: ranked_in_torch,
    swiglu: lambda z: (F.silu(z[..., :3]) * z[..., 3:], z.sum(-2)),
}
# The placements of a and b, and that of an elementwise result.
SHARDINGS = [
    (Shard(0), Replicate(), Shard(0)),
    (Shard(1), Replicate(), Shard(1)),
    (Replicate(), Shard(1), Shard(2)),
    (Shard(2), Shard(0), Replicate()),
    (Shard(1), Shard(1), Shard(1)),
]


def check_sharded_products(mesh):
    inputs = [randn(2, 5, 7), randn(7, 6), randn(6)]  # 5 and 7 leave the shards uneven
    for (*placements, expected), (function, reference) in itertools.product(SHARDINGS, EPILOGUES.items()):
        pairs = zip(inputs, [*placements, Replicate()], strict=True)
        a, b, bias = (distribute_tensor(x.detach(), mesh, [at]).requires_grad_() for x, at in pairs)
        results = as_tuple(matmul(a, b, bias=bias, alpha=0.5, epilogue=function))
        assert function is not ops.tanh or results[0].placements == (expected,)
        assert Partial() not in [y.placements[0] for y in results]
        found = with_gradients([y.full_tensor() for y in results], [a, b, bias])
        found[-3:] = [gradient.full_tensor() for gradient in found[-3:]]
        assert_close(found, with_gradients(reference(inputs[0] @ inputs[1] * 0.5 + inputs[2]), inputs))


def check_sharded_linear_backward(mesh):
    inputs = dy, x, weight = [randn(*shape).detach() for shape in ((5, 6), (5, 7), (6, 7))]
    for placement in (Shard(0), Shard(1), Replicate()):
        found = linear_backward(*(distribute_tensor(each, mesh, [placement]) for each in inputs))
        assert_close([each.full_tensor() for each in found], [dy @ weight, dy.T @ x, dy.sum(0)])


def check_data_parallel(mesh, rank):
    def block():
        return nn.Sequential(nn.Linear(6, 10), nn.GELU(), nn.Linear(10, 6))

    def sharded(model):
        for part in (model[0], model[1][0], model):  # a block, a layer inside a fused block, and the rest
            fully_shard(part, mesh=mesh)
        return model

    def train(model, x):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]

    model, x = nn.Sequential(block(), block(), block()).double(), randn(2, 4, 6).detach()
    expected = train(copy.deepcopy(model), x)
    for wrap in (
        lambda m: nn.parallel.DistributedDataParallel(accelerate(m)),
        lambda m: sharded(accelerate(m)),
        lambda m: accelerate(sharded(m)),
    ):
        assert_close(train(wrap(copy.deepcopy(model)), x[rank]), expected)


def check_int8_under_fsdp(mesh):
    model, x = nn.Sequential(nn.Linear(6, 10), nn.GELU(), nn.Linear(10, 6)), torch.randn(4, 6)
    whole, ours = (accelerate(copy.deepcopy(model), weights="int8") for _ in range(2))
    for part in (ours[0], ours):
        fully_shard(part, mesh=mesh, reshard_after_forward=True)
    with torch.no_grad():
        for _ in range(3):
            assert_close(ours(x), whole(x))
            for parameter in (*ours.parameters(), *whole.parameters()):
                parameter.mul_(-1.5)


def check_fused_loss_under_fsdp(mesh):
    from .causal_models import assert_same_step, pair, tiny

    head.LEAST_LOGITS["cpu"] = 0
    for groups in (lambda m: [], lambda m: [m.lm_head], lambda m: [[m.model.final_layernorm, m.lm_head]]):
        plain, ours = pair(tiny("phi"))
        for part in (*ours.model.layers, *groups(ours), ours):
            fully_shard(part, mesh=mesh)
        for _ in range(2):
            assert_same_step(plain, ours)


if __name__ == "__main__":
    own_rank = int(sys.argv[1])
    distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=own_rank, world_size=2)
    torch.manual_seed(0)
    both = init_device_mesh("cpu", (2,))
    check_sharded_products(both)
    check_sharded_linear_backward(both)
    check_data_parallel(both, own_rank)
    check_int8_under_fsdp(both)
    if importlib.util.find_spec("transformers"):
        check_fused_loss_under_fsdp(both)
    distributed.barrier()
    distributed.destroy_process_group()
