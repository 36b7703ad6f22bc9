"""Chat with a small language model in 4 bits, on a CPU. It answers its arguments, or else what is typed."""

import sys

import torch
from transformers import AutoTokenizer, TextStreamer

from anygemm.huggingface import load

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def typed_questions():
    try:
        while question := input("> "):
            yield question
    except EOFError:
        return


if __name__ == "__main__":
    model, tokenizer = load(NAME, "nf4", dtype=torch.float32), AutoTokenizer.from_pretrained(NAME)
    streamer, messages = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True), []
    for question in sys.argv[1:] or typed_questions():
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=200, streamer=streamer)
        answer = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
