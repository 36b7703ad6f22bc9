"""A mixture-of-experts layer in two grouped products, with no host synchronisation."""

import torch
from torch import nn

from anygemm import epilogue, grouped_matmul, ops


@epilogue
def swiglu(z):
    gate, up = ops.split(z)
    return ops.silu(gate) * up


@epilogue
def weighted(z, share):
    return z * share


class MixtureOfExperts(nn.Module):
    def __init__(self, width, hidden, experts, chosen=2):
        super().__init__()
        self.chosen = chosen
        self.router = nn.Linear(width, experts)
        self.up = nn.Parameter(torch.randn(experts, width, 2 * hidden) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts, hidden, width) / hidden**0.5)

    def forward(self, x):
        shares, experts = self.router(x).softmax(-1).topk(self.chosen)
        experts, order = experts.flatten().sort()
        ends = torch.searchsorted(experts, torch.arange(len(self.up), device=x.device), right=True)
        hidden = grouped_matmul(x[order // self.chosen], self.up, ends, epilogue=swiglu)
        y = grouped_matmul(hidden, self.down, ends, epilogue=weighted, args=(shares.view(-1, 1)[order],))
        return y[order.argsort()].view(len(x), self.chosen, -1).sum(1)


if __name__ == "__main__":
    torch.manual_seed(0)
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    layer = MixtureOfExperts(32, 64, experts=8).to(device, dtype)
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.01)
    x = torch.randn(256, 32, device=device, dtype=dtype)
    for step in range(61):
        loss = (layer(x) - x.sin()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.4f}")
