"""Prints the rows of the perplexity table in docs/models.md. It downloads two small models."""

import copy

import torch
import transformers

from anygemm.torch import quantize

MODELS = {"SmolLM2-135M-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct", "GPT-2": "openai-community/gpt2"}
FORMATS = (("int8", None), ("nf4", None), ("int4", 32), ("int4", None))  # with the size of a block
TEXT = (
    "The river rises in the hills to the north of the town, and flows south through farmland for about forty "
    "miles before it reaches the sea. In the nineteenth century it carried coal and timber to the coast, but "
    "the railway took most of that trade, and today it is used mainly for fishing and sailing.\n\n"
    "Bread needs only flour, water, salt and yeast. The yeast feeds on sugars in the flour and gives off a "
    "gas, which the dough traps as it rises. Kneading makes the dough stronger, so that it holds more of the "
    "gas, and the heat of the oven then sets the loaf and browns its crust."
)


def perplexity(model, tokens):
    with torch.no_grad():
        return float(model(tokens, labels=tokens).loss.exp())


def main():
    for title, name in MODELS.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
        rounded = (quantize(copy.deepcopy(model), format, block_size=size) for format, size in FORMATS)
        ratios = [f"{perplexity(each, tokens) / perplexity(model, tokens):.2f}" for each in rounded]
        print(f"| {' | '.join([title, *ratios])} |")


if __name__ == "__main__":
    main()
