"""Calls that need gradients, in autograd and under `torch.func`."""
