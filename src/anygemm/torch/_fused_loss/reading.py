"""Reads a model's forward, to learn whether anything but its loss needs the values of its logits.

The forward will run on stand-ins for its model and its logits. They cannot imitate everything, so the source
must show that they are used only in the ways that they understand.
"""

from __future__ import annotations

import ast
import functools
import inspect
from typing import Any, NamedTuple

from torch import nn

# transformers' decorators that read nothing of the model but its configuration, and never see the logits.
_HARMLESS_DECORATORS = ("can_return_tuple.", "deprecate_kwarg.", "merge_with_config_defaults.")
_UNDERSTOOD_METHODS = ("float", "contiguous", "tanh", "to")
_TANH = ("torch.tanh", "F.tanh", "nn.functional.tanh")


class Reading(NamedTuple):
    head: str = ""  # the name of the child that makes the logits
    refusal: str | None = None


class _Refused(Exception):
    """Its message says what the forward does."""


@functools.lru_cache(maxsize=256)
def read(forward: Any) -> Reading:
    try:
        return Reading(_Forward(_undecorated(forward)).head())
    except _Refused as error:
        return Reading(refusal=str(error))


def _undecorated(function: Any) -> Any:
    while inspect.isfunction(function) and hasattr(function, "__wrapped__"):
        is_transformers = function.__globals__.get("__name__", "").startswith("transformers.")
        if not (is_transformers and function.__code__.co_qualname.startswith(_HARMLESS_DECORATORS)):
            raise _Refused("its forward has a decorator that could look at the logits")
        function = function.__wrapped__
    if not inspect.isfunction(function) or "__class__" in function.__code__.co_freevars:
        raise _Refused("its forward calls super(), or is no plain function")
    return function


def _parsed(function: Any) -> ast.FunctionDef:
    try:
        source = inspect.getsource(function)
        # A docstring or a comment may start left of the method, so the indentation cannot be removed.
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
        return next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    except (OSError, SyntaxError, StopIteration):
        raise _Refused("the source of its forward cannot be read") from None


class _Forward:
    def __init__(self, function: Any) -> None:
        self.globals, self.tree = function.__globals__, _parsed(function)
        self.nodes = [node for statement in self.tree.body for node in ast.walk(statement)]
        self.parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}
        losses = self._calls_of("loss_function")
        if len(losses) != 1 or function.__code__.co_varnames[:1] != ("self",):
            raise _Refused("its forward does not call self.loss_function exactly once")
        self.loss = losses[0]
        given = [*self.loss.args[:1], *(x.value for x in self.loss.keywords if x.arg == "logits")]
        if len(given) != 1 or not isinstance(given[0], ast.Name):
            raise _Refused("its loss is not that of a variable of logits")
        self.logits = given[0]

    def head(self) -> str:
        """The child whose result reaches the loss, with nothing else needing it."""
        uses = self._reads_of(self.logits.id)
        calls = [x for x in self.nodes if isinstance(x, ast.Call) and _child_called(x) and self._is_stored(x)]
        if len(calls) != 1 or len(calls[0].args) != 1 or calls[0].keywords:
            raise _Refused("its logits are not the scaled or capped result of one layer")
        call, name = calls[0], _child_called(calls[0])
        for use in uses:
            if not (use is self.logits or self._is_stored(use) or self._is_returned(use)):
                raise _Refused(f"it needs its logits for `{ast.unparse(self.parents[use])[:60]}`")
        for node in (call, self.loss):
            # A `with` block may change gradients or types, and a loop may call the layer again.
            if not all(isinstance(x, ast.If) for x in self._blocks_around(node)):
                raise _Refused("its output layer or its loss is inside a block other than `if`")
        self._check_uses_of_self(call, name)
        self._check_input_is_left_alone(call)
        return name

    def _calls_of(self, name: str) -> list[ast.Call]:
        return [x for x in self.nodes if isinstance(x, ast.Call) and _child_called(x) == name]

    def _reads_of(self, name: str) -> list[ast.Name]:
        return [x for x in self.nodes if isinstance(x, ast.Name) and x.id == name and _is_read(x)]

    def _is_stored(self, node: ast.AST) -> bool:
        """Whether the value goes back into the variable of logits, by steps that its stand-in can take."""
        parent = self.parents[node]
        if isinstance(parent, ast.Assign):
            return [ast.unparse(x) for x in parent.targets] == [self.logits.id]
        if isinstance(parent, ast.BinOp):
            is_divided = isinstance(parent.op, ast.Div) and parent.left is node
            return (is_divided or isinstance(parent.op, ast.Mult)) and self._is_stored(parent)
        if isinstance(parent, ast.Call):
            return ast.unparse(parent.func) in _TANH and parent.args == [node] and self._is_stored(parent)
        if isinstance(parent, ast.Attribute) and parent.attr in _UNDERSTOOD_METHODS:
            call = self.parents[parent]
            return isinstance(call, ast.Call) and call.func is parent and self._is_stored(call)
        return False

    def _is_returned(self, node: ast.AST) -> bool:
        """Whether the value is only returned, as an output's `logits` or in a tuple, which is never fused."""
        for block in self._blocks_around(node):
            is_for_tuples = isinstance(block, ast.If) and ast.unparse(block.test) == "not return_dict"
            if is_for_tuples and any(node in ast.walk(x) for x in getattr(block, "body", ())):
                return isinstance(self.parents[node], ast.Tuple)
        keyword = self.parents[node]
        if not isinstance(keyword, ast.keyword) or keyword.arg != "logits":
            return False
        call = self.parents[keyword]
        kind = self.globals.get(ast.unparse(call.func)) if isinstance(call, ast.Call) else None
        bases = [base.__name__ for base in getattr(kind, "__mro__", ())]
        return "ModelOutput" in bases and isinstance(self.parents[call], ast.Return)

    def _blocks_around(self, node: ast.AST) -> list[ast.AST]:
        blocks = []
        while (node := self.parents[node]) is not self.tree:
            blocks += [node] * (hasattr(node, "body") or hasattr(node, "generators"))
        return blocks

    def _check_uses_of_self(self, head: ast.Call, name: str) -> None:
        for use in self._reads_of("self"):
            member = self.parents[use]
            if not isinstance(member, ast.Attribute) or not _is_read(member) or member.attr.startswith("__"):
                raise _Refused("its forward changes the model, or passes it on")
            reads_weight = getattr(self.parents[member], "attr", None) == "weight"
            is_other_use = member is not head.func and member is not self.loss.func and not reads_weight
            if member.attr in (name, "loss_function") and is_other_use:
                raise _Refused(f"its forward has another use for {member.attr}")

    def _check_input_is_left_alone(self, head: ast.Call) -> None:
        """The layer's product is put off until the loss, and nothing may write to its input meanwhile."""
        inputs = {x.id for x in ast.walk(head.args[0]) if isinstance(x, ast.Name)} - {"self"}
        between = range((head.end_lineno or head.lineno) + 1, self.loss.lineno)
        for node in self.nodes:
            if isinstance(node, ast.AugAssign) and ast.unparse(node.target) == self.logits.id:
                if not isinstance(node.op, ast.Mult | ast.Div):
                    raise _Refused(f"it needs its logits for `{ast.unparse(node)[:60]}`")
            elif isinstance(node, ast.Name) and node.id in inputs and node.lineno in between:
                raise _Refused(f"it uses {node.id} between its output layer and its loss")


def _is_read(node: ast.Name | ast.Attribute) -> bool:
    return isinstance(node.ctx, ast.Load)


def _child_called(call: ast.Call) -> str:
    """`name` for `self.name(...)`, and otherwise empty."""
    function = call.func
    is_member = isinstance(function, ast.Attribute) and ast.unparse(function.value) == "self"
    return getattr(function, "attr", "") if is_member else ""


def has_a_loss_function(module: nn.Module) -> bool:
    """Whether it has a `loss_function`. Reading that from the instance makes some models log a warning."""
    return hasattr(type(module), "loss_function") or "loss_function" in vars(module)
