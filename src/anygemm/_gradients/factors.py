"""The gradient of one factor is the product of the other with `dz`, the gradient of the sums."""

from collections.abc import Callable
from typing import Any

from .._api.request import A


def factors_of_gradient(
    position: int,
    other: Any,
    dz: Any,
    transposed: Callable[[Any], Any],
    is_turned: bool = False,
    other_is_turned: bool = False,
) -> tuple[Any, Any]:
    """The two factors whose product is a gradient: `dz @ b.T` for a, and `a.T @ dz` for b.

    With `is_turned`, the product is the gradient's transpose. With `other_is_turned`, `other` is given
    transposed, as a layer's weight is.
    """
    dz = transposed(dz) if is_turned else dz
    other = transposed(other) if is_turned == other_is_turned else other
    return (dz, other) if (position == A) != is_turned else (other, dz)
