"""What each of two gloo ranks runs: python -m loss.two_ranks RANK STORE_FILE"""

import itertools
import sys

import torch
from torch import distributed
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

from anygemm import linear_cross_entropy
from anygemm._loss import gradients
from anygemm.torch._loss import collectives

from .support import EVERY_OPTION, assert_near, cotangent_for, exact, problem


def check(mesh, of_x, of_weight, reduction, function=linear_cross_entropy, classes=37):
    x, weight, target, bias, class_weight = problem(classes=classes, dtype=torch.float64, ignored=3)
    options = {"reduction": reduction, "class_weight": class_weight, **EVERY_OPTION}
    leaves = [
        distribute_tensor(each, mesh, [placement]).requires_grad_()
        for each, placement in ((x, of_x), (weight, of_weight), (bias, Replicate()))
    ]
    loss = function(*leaves[:2], target, leaves[2], **options).full_tensor()
    found = torch.autograd.grad(loss, leaves, cotangent_for(loss))
    assert_near(
        [loss, *(each.full_tensor() for each in found)], exact(x, weight, target, bias, **options), x.dtype
    )


def only_small(reduced):
    def checked(groups, x, operation):
        assert x.ndim < 2 or x.shape[1] == 16, "only statistics and the gradient of x may travel"
        return reduced(groups, x, operation)

    return checked


if __name__ == "__main__":
    distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=2)
    both = init_device_mesh("cpu", (2,))
    collectives._reduced = only_small(collectives._reduced)
    pairs = [(Replicate(), Shard(0)), (Shard(1), Shard(0)), (Shard(0), Replicate()), (Shard(2), Shard(1))]
    for gradients.CPU_BYTES, pair, name in itertools.product((1024, 1 << 20), pairs, ("mean", "none")):
        check(both, *pair, name)
    check(both, *pairs[0], "sum", classes=1)  # the second rank has no class
    check(both, *pairs[0], "mean", torch.compile(linear_cross_entropy, fullgraph=True, backend="aot_eager"))
    distributed.barrier()
    distributed.destroy_process_group()
