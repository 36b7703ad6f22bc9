"""What the loss's large steps become on an H100. No GPU is needed."""

import pytest
from hopper.offline import array

from anygemm import ops
from anygemm._api.epilogue import trace_of
from anygemm._api.request import MAP, USUAL, Request, translate
from anygemm._loss import exponentials, formulas
from anygemm._planner.rewrites.simplify import simplified
from anygemm._planner.schedule import Schedule
from anygemm._planner.select import Choice

TOKENS, CLASSES, K = 8192, 50257, 768
X, WEIGHT, ROWS = array((TOKENS, K)), array((CLASSES, K)), array((TOKENS, 1), "float32")
LOGITS = array((TOKENS, CLASSES))._replace(strides=(50304 * 2, 2))


def schedule(operands, outs=(), options=USUAL, epilogue=None, args=()):
    operands = operands | {f"args[{index}]": each for index, each in enumerate(args)}
    options = options._replace(epilogue=trace_of(epilogue, len(args)))
    (problem,) = simplified(translate(Request(operands, outs, options, False, 16)).problem)
    return Schedule(problem, Choice())


@pytest.mark.parametrize("formula", [formulas.logits_and_statistics, exponentials.with_statistics])
def test_the_forward_product_is_fused(formula):
    epilogue = formulas.bound(formula, shift=ROWS, column=array((TOKENS, 1), "int64"))
    found = schedule({"a": X, "b": WEIGHT.transposed()}, (LOGITS, None, None), **epilogue)
    assert not found.copies and not found.unfused and found.workspace_bytes < 16 << 20


def test_the_map_moves_whole_vectors():
    epilogue = formulas.bound(formulas.slopes, logsumexp=ROWS, of_softmax=ROWS, shift=ROWS)
    found = schedule({"a": LOGITS}, (LOGITS,), MAP, **epilogue)
    assert [step.description for step in found.steps] == ["pointwise map, 8 elements an access"]


@pytest.mark.parametrize(("a", "b"), [(LOGITS, WEIGHT), (LOGITS.transposed(), X)])
def test_the_backward_products_copy_nothing(a, b):
    found = schedule({"a": a, "b": b, "alpha": array((), "float32")})
    assert not found.copies and not found.unfused


def test_an_exponential_is_only_as_fine_as_the_output_that_it_feeds():
    found = schedule({"a": X, "b": WEIGHT.transposed()}, (LOGITS, array((TOKENS,), "float32")), epilogue=_two)
    epilogue = found.steps[0].source.headers()["generated_epilogue.cuh"]
    assert "exp<op::COARSE>" in epilogue and "tanh<op::FINE>" in epilogue


def _two(z):
    return ops.exp(ops.tanh(z)), ops.sum(ops.tanh(z), -1)
