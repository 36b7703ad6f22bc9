"""The layers above this one register here to take over the calls that their frameworks must see.

Nobody need import them first, so this file alone names them, to load each on first sight of such a call.
"""

from collections.abc import Callable
from typing import Any

from .._runtime import forking

_PACKAGES = {"torch": "anygemm.torch", "jax": "anygemm._jax"}
registered: dict[str, Callable[..., Any]] = {}


def taker(framework: str) -> Callable[..., Any]:
    """The function that takes over a framework's calls, given the dispatcher and the arguments of `run`."""
    forking.imported(_PACKAGES[framework])
    return registered[framework]


def while_compiling(*call: Any) -> Any:
    """Hands over a call that `torch.compile` is reading, which follows only a plain import."""
    from ..torch._calls import compiling  # noqa: F401

    return registered["torch.compile"](*call)


def loss_taker(framework: str) -> Callable[..., Any]:
    """The function that takes over `linear_cross_entropy` for a framework. `torch.compile` traces this."""
    if framework == "torch":
        from ..torch._loss import handoff

        return handoff.run
    from .._jax import loss

    return loss.run


def einsum_while_compiling(*call: Any) -> Any:
    from ..torch._calls import einsum

    return einsum.run(*call)
