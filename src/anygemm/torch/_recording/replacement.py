"""What `accelerate` puts in an instance's attributes, in front of a method of its class.

It is an ordinary bound method, since `torch.compile` would compile any other callable once for each module.
The method hands its call to a Replacement, which is kept in a second attribute.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from .._layers.declined import DeclinedSizes

_PREFIX = "_anygemm_method_"


class Replacement:
    """Does a method's work in another way. The class's method stays the definition."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name
        self.declined = DeclinedSizes()  # where the class's method is the faster

    def run(self, module: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        raise NotImplementedError

    def install(self) -> Any:
        """Puts this in place of the module's method, and returns the new bound method."""
        own, name = vars(self.module), self.name
        # The method comes second. Pickle restores it by reading its name, which the first has set by then.
        own.pop(name, None)
        own[_PREFIX + name] = self
        own[name] = types.MethodType(_function(getattr(type(self.module), name), name), self.module)
        return own[name]

    def remove(self) -> None:
        """Uninstalls this. If someone has wrapped our method, that stays and calls the class's."""
        own = vars(self.module)
        del own[_PREFIX + self.name]
        if not is_patched(self.module, self.name):
            own.pop(self.name, None)


@functools.lru_cache(maxsize=1024)
def _function(original: Any, name: str) -> Callable[..., Any]:
    # TorchScript compiles the original's source with the method's globals. So the method takes the
    # original's, and finds all of its own names in its closure.
    attribute, read, class_of, is_compiling = _PREFIX + name, getattr, type, is_dynamo_compiling

    def method(self: nn.Module, /, *args: Any, **keywords: Any) -> Any:
        replacement = read(self, attribute, None)  # None if someone kept this method from before `restore`
        if replacement is None or (
            args and not is_compiling() and replacement.declined.covers(args[0], self.training)
        ):
            return read(class_of(self), name)(self, *args, **keywords)
        return replacement.run(self, args, keywords)

    code = method.__code__.replace()  # a copy, as torch.compile ties what it makes of code to its globals
    wrapper: Any = types.FunctionType(code, getattr(original, "__globals__", {}), closure=method.__closure__)
    functools.update_wrapper(wrapper, original)
    wrapper.__name__ = name
    # BERT and its kin inspect a method on every call, which takes longer through a wrapper.
    wrapper.__signature__ = inspect.signature(original)
    return wrapper  # type: ignore[no-any-return]


_CODE = _function(nn.Module.forward, "forward").__code__


def replaces(value: Any, module: nn.Module, name: str | None = None) -> bool:
    """Whether the value is our method of this module. It compares code, as a wrapper copies all else."""
    function: Any = getattr(value, "__func__", None)
    is_ours = getattr(function, "__code__", None) == _CODE and value.__self__ is module
    return is_ours and name in (None, function.__name__)


def is_patched(module: nn.Module, name: str) -> bool:
    """Whether someone else has replaced a method on this instance."""
    return name in vars(module) and not replaces(vars(module)[name], module, name)


def installed(module: nn.Module, name: str) -> Replacement | None:
    found: Replacement | None = vars(module).get(_PREFIX + name)
    return found


def remove_replacements(module: nn.Module) -> None:
    own = vars(module)
    for attribute, value in list(own.items()):
        if attribute.startswith(_PREFIX) or replaces(value, module, attribute):
            del own[attribute]
        elif replaces(value, module):  # where someone else's wrapper keeps it
            own[attribute] = types.MethodType(getattr(type(module), value.__func__.__name__), module)
