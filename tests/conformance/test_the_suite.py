"""The suite can fail: each fault that is planted in the reference engine is caught."""

import ctypes

import numpy as np
import pytest

from anygemm._core.problem import Factor
from anygemm._engines import reference

from .backends import NUMPY
from .harness import check
from .scenario import Array, product

STORE, MULTIPLY = reference._store, reference._multiply


def writes_past_the_end(output, value, pointers):
    STORE(output, value, pointers)
    ctypes.memset(pointers[output.view.slot] + output.view.extent[1], 0, 1)


def skips_the_last_column(output, value, pointers):
    STORE(output._replace(view=output.view.sliced(-1, 0, value.shape[-1] - 1)), value[..., :-1], pointers)


def rounds_twice(output, value, pointers):
    STORE(output, value.astype(np.float16), pointers)


def loses_a_term(product, pointers, invariant):
    a, b = product.a.sliced(-1, 0, product.k - 1), product.b[0].sliced(-2, 0, product.k - 1)
    return MULTIPLY(product._replace(factors=(Factor(a), Factor(b))), pointers, invariant)


def reads_past_k(product, pointers, invariant):
    """As a kernel would that pads one operand with zeros, and trusts them to cancel the other's padding."""
    beyond = reference.array_at(product.a.sliced(-1, product.k, 1), pointers).astype(float)
    return [total + 0 * beyond for total in MULTIPLY(product, pointers, invariant)]


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("_store", writes_past_the_end, "written outside"),
        ("_store", skips_the_last_column, r"33 of \d+ wrong"),
        ("_store", rounds_twice, "wrong"),
        ("_multiply", loses_a_term, "wrong"),
        ("_multiply", reads_past_k, "is nan"),
    ],
)
def test_a_planted_fault(monkeypatch, name, fault, message):
    scenario = product(33, 47, 300, "bfloat16", bias=Array((47,), "bfloat16"), whole=True)
    check(scenario, NUMPY)
    monkeypatch.setattr(reference, name, fault)
    with pytest.raises(AssertionError, match=f"^reference: .*{message}(.*\n)+check\\(Scenario"):
        check(scenario, NUMPY)


@pytest.mark.parametrize(
    ("dtype", "precision", "whole"),
    [("bfloat16", "ieee", True), ("bfloat16", "int8", True), ("float32", "ieee", False)],
)
def test_a_term_that_is_lost_beside_quantised_weights(monkeypatch, dtype, precision, whole):
    fields = {"quantised": "int4", "precision": precision, "whole": whole, "out_dtype": "float32"}
    scenario = product(9, 16, 1024, dtype, "uint8", **fields)
    check(scenario, NUMPY)
    monkeypatch.setattr(reference, "_multiply", loses_a_term)
    with pytest.raises(AssertionError, match=r"^reference: .*wrong"):
        check(scenario, NUMPY)
