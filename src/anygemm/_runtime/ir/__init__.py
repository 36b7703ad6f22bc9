"""A small typed layer over LLVM IR: values with operators, and `for` and `with` for control flow."""

from .function import Function, Module, Operand, Value, Variable
from .types import BOOL, F16, F32, F64, I8, I16, I32, I64, POINTER, U8, U16, U32, U64, VOID, Type

__all__ = [
    "BOOL", "F16", "F32", "F64", "I8", "I16", "I32", "I64", "POINTER", "U8", "U16", "U32", "U64", "VOID",
    "Function", "Module", "Operand", "Type", "Value", "Variable",
]  # fmt: skip
