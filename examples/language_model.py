"""A model from `transformers` that continues a prompt on our operators.

It takes a model's folder or hub name, which may be quantised, and a prompt. On the simulator the
default model takes some minutes. It needs the extra `transformers`.
"""

import sys

import torch
import transformers

from tilelang_mfma import ops


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct", text="The capital of France is"):
    device = "cuda" if torch.version.hip and torch.cuda.is_available() else "cpu"
    model = ops.patch_model(name, dtype=torch.bfloat16).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(text, return_tensors="pt").to(device)
    print(tokenizer.decode(model.generate(**prompt, max_new_tokens=8, do_sample=False)[0]))


if __name__ == "__main__":
    main(*sys.argv[1:])
