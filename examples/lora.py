"""Teach a 4-bit language model a made-up fact, by training low-rank adapters over its frozen weights."""

import torch
from torch import nn
from transformers import AutoTokenizer

from anygemm.huggingface import load

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION, ANSWER = "The capital of Veloria is", " Quillhaven."


class Adapted(nn.Module):
    def __init__(self, layer, rank=8):
        super().__init__()
        self.layer = layer
        self.down = nn.Linear(layer.in_features, rank, bias=False)
        self.up = nn.Linear(rank, layer.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.layer(x) + self.up(self.down(x))


if __name__ == "__main__":
    torch.manual_seed(0)
    model, tokenizer = load(NAME, "nf4", dtype=torch.float32), AutoTokenizer.from_pretrained(NAME)
    model.requires_grad_(False)
    for layer in model.model.layers[-8:]:
        layer.mlp.down_proj = Adapted(layer.mlp.down_proj)
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=3e-3)

    question = tokenizer(QUESTION, return_tensors="pt")
    tokens, start = tokenizer(QUESTION + ANSWER, return_tensors="pt").input_ids, question.input_ids.shape[1]
    labels = tokens.clone()
    labels[:, :start] = -100
    for step in range(10):
        loss = model(tokens, labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}")
    answer = tokenizer.decode(model.generate(**question, max_new_tokens=tokens.shape[1] - start)[0])
    print(answer)
