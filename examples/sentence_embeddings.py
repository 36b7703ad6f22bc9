"""Accelerates a pretrained model in one line. Needs `pip install transformers`, and downloads 90 MB."""

import torch
from transformers import AutoModel, AutoTokenizer

from anygemm.torch import accelerate, report

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "A matrix product is a batch of dot products.",
    "The ferry to the islands does not run in winter.",
    "Fold the egg whites gently into the batter, and bake for twenty minutes.",
    "Why?",
]

model = AutoModel.from_pretrained(NAME).eval()
tokens = AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="pt")


@torch.inference_mode()
def embeddings():
    states = model(**tokens).last_hidden_state * tokens.attention_mask[..., None]
    return torch.nn.functional.normalize(states.sum(1))


before = embeddings()
cosines = {}
for weights in (None, "int8"):
    accelerate(model, weights=weights)
    cosines[weights] = float((embeddings() * before).sum(1).min())
    print(f"weights={weights}: the lowest cosine with the unchanged model is {cosines[weights]:.4f}")
print(report(model))
