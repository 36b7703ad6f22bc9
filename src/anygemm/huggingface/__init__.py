"""Loads Hugging Face's causal language models with quantised weights."""

from ._load import load

__all__ = ["load"]
