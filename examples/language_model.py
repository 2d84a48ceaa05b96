"""A model from `transformers` that runs on our linear and attention operators.

It continues a prompt, and compares each step's logits with float32's. On the simulator the default
model takes some minutes. It needs `pip install transformers`.
"""

import copy
import sys

import torch
import transformers

from tilelang_mfma import ops


class Linear(torch.nn.Linear):
    def forward(self, x):
        return ops.linear(x, self.weight, self.bias)


def attention(module, q, k, v, mask, scaling=None, dropout=0.0, sliding_window=None, **_):
    """Causal, for sequences with no padding. Any keys beyond the queries' number were cached."""
    if mask is not None or dropout:
        raise ValueError("this attention takes no mask and no dropout")
    options = {"scale": scaling, "window": sliding_window, "enable_gqa": True}
    return ops.attention(q, k, v, is_causal=True, align_ends=True, **options).transpose(1, 2), None


def on_our_operators(model):
    transformers.AttentionInterface.register("tilelang_mfma", attention)
    model.set_attn_implementation("tilelang_mfma")
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = Linear
    return model


@torch.no_grad()
def continuation(model, prompt, count, forced=None):
    """The new tokens, and all logits. Each token is the likeliest, or else the `forced` one."""
    step = model(prompt, use_cache=True)
    tokens, logits = [], [step.logits]
    for i in range(count):
        tokens.append(step.logits[:, -1:].argmax(-1) if forced is None else forced[:, i : i + 1])
        step = model(tokens[-1], past_key_values=step.past_key_values, use_cache=True)
        logits.append(step.logits)
    return torch.cat(tokens, 1), torch.cat(logits, 1).float()


def compare(exact, prompt, count=8):
    """Our tokens, and how far our logits and torch's bfloat16 ones are from float32's."""
    theirs = copy.deepcopy(exact)
    for parameter in theirs.parameters():  # As when it is loaded in bfloat16: buffers stay.
        parameter.data = parameter.data.bfloat16()
    tokens, ours = continuation(on_our_operators(copy.deepcopy(theirs)), prompt, count)
    right, torchs = (continuation(model, prompt, count, tokens)[1] for model in (exact, theirs))
    errors = [float((logits - right).square().mean().sqrt()) for logits in (ours, torchs)]
    assert errors[0] <= 2 * errors[1], errors
    return tokens, errors


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct", text="The capital of France is"):
    device = "cuda" if torch.version.hip and torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    tokens, errors = compare(model, tokenizer(text, return_tensors="pt").input_ids.to(device))
    print(text + tokenizer.decode(tokens[0]))
    print("RMS error of the logits: ours {:.4f}, torch's bfloat16 {:.4f}".format(*errors))


if __name__ == "__main__":
    main(*sys.argv[1:])
