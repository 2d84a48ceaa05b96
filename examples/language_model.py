"""A model from `transformers` that runs on our linear and attention operators.

It continues a prompt, and compares each step's logits with float32's. On the simulator the default
model takes some minutes. It needs `pip install transformers`.

`ops.attention` takes no mask. So each layer reads the model's mask, which synchronizes with the
GPU, and splits it into calls. That covers padding, packed sequences, sliding windows and static KV
caches. What cannot be expressed, such as a softcap or a bias, raises `ValueError`.
"""

import copy
import sys
from dataclasses import dataclass

import torch
import transformers

from tilelang_mfma import ops

NAME = "tilelang_mfma"
WAY_OUT = 'use attn_implementation="eager"'
NOT_FOR_ATTENTION = {
    *("is_causal", "sliding_window", "position_ids", "cache_position"),  # The mask has them.
    *("use_cache", "return_dict", "output_hidden_states", "output_router_logits"),
    *("labels", "shift_labels", "num_items_in_batch", "logits_to_keep"),
}
"""Keywords that reach an attention function, and that it may ignore. Any other is refused."""


class Linear(torch.nn.Linear):
    def forward(self, x):
        return ops.linear(x, self.weight, self.bias)


@dataclass
class Run:
    """Neighbouring queries that one call of `ops.attention` serves, and the keys that they see."""

    first_key: int
    end_key: int
    queries: int = 1
    is_causal: bool = False


def runs_of(seen, window):
    """Splits the queries into runs, in which all see the same keys or each sees one more."""
    keys = torch.arange(seen.shape[1], device=seen.device)
    firsts = (seen.cumsum(1) == 0).sum(1)
    ends = firsts + seen.sum(1)
    if not torch.equal(seen, (firsts[:, None] <= keys) & (keys < ends[:, None])):
        raise ValueError(f"the mask hides keys between two that a query sees: {WAY_OUT}")
    runs = []
    for first, end in zip(firsts.tolist(), ends.tolist(), strict=True):
        if runs:
            run = runs[-1]
            is_causal = end == run.end_key + 1
            wanted = max(run.first_key, end - window) if is_causal else run.first_key
            follows = first == wanted and end == run.end_key + is_causal
            if follows and (run.queries == 1 or run.is_causal == is_causal):
                runs[-1] = Run(run.first_key, end, run.queries + 1, is_causal)
                continue
        runs.append(Run(first, end))
    return runs


def masked_attention(q, k, v, seen, attend):
    """Attends under the (queries, keys) mask `seen`, which the whole batch shares."""
    if not (used := seen.any(0)).all():  # Padding, and the empty places of a static cache.
        k, v, seen = k[:, :, used], v[:, :, used], seen[:, used]
    window = max(int(seen.sum(1).max()), 1)
    runs, outs = runs_of(seen, window), []
    for run, queries in zip(runs, q.split([run.queries for run in runs], 2), strict=True):
        keys = slice(run.first_key, run.end_key)
        options = {"is_causal": True, "align_ends": True, "window": window} if run.is_causal else {}
        outs.append(attend(queries, k[:, :, keys], v[:, :, keys], **options))
    return torch.cat(outs, 2)


def attention(module, q, k, v, attention_mask, scaling=None, dropout=0.0, s_aux=None, **others):
    """Replaces the model's eager attention, in which only the mask says what a query sees."""
    given = {name for name, value in others.items() if value is not None and value is not False}
    if unknown := sorted(given - NOT_FOR_ATTENTION) + ["dropout"] * bool(dropout):
        raise ValueError(f"ops.attention cannot apply the model's {', '.join(unknown)}: {WAY_OUT}")

    def attend(*tensors, **mask):
        out, lse = ops.attention(*tensors, scale=scaling, enable_gqa=True, return_lse=True, **mask)
        if s_aux is None:
            return out
        # An attention sink is one more score, whose value is zero.
        return (out * torch.sigmoid(lse - s_aux[:, None])[..., None]).to(out.dtype)

    if attention_mask is None:
        return attend(q, k, v).transpose(1, 2).contiguous(), None
    seen = visible(attention_mask).expand(len(q), q.shape[2], k.shape[2])
    if (seen == seen[:1]).all():
        out = masked_attention(q, k, v, seen[0], attend)
    else:
        rows = zip(q.split(1), k.split(1), v.split(1), seen, strict=True)
        out = torch.cat([masked_attention(*row, attend) for row in rows])
    return out.transpose(1, 2).contiguous(), None


def visible(mask):
    """Converts a boolean or additive mask of (batch, 1, queries, keys) to a boolean one."""
    if mask.ndim != 4 or mask.shape[1] != 1:
        raise ValueError(f"the mask of {tuple(mask.shape)} is not one for all heads: {WAY_OUT}")
    if mask.dtype == torch.bool:
        return mask[:, 0]
    if mask.requires_grad or not ((mask == 0) | (mask <= torch.finfo(torch.float16).min)).all():
        raise ValueError(f"the mask adds a bias to the scores: {WAY_OUT}")
    return mask[:, 0] == 0


def on_our_operators(model):
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel) and not (
            part._supports_sdpa or part._supports_flash_attn or part._supports_flex_attn
        ):
            raise ValueError(f"{type(part).__name__} has only an attention of its own: {WAY_OUT}")
    transformers.AttentionInterface.register(NAME, attention)
    # With no mask function of this name, `transformers` would drop every mask.
    transformers.AttentionMaskInterface.register(NAME, transformers.masking_utils.eager_mask)
    model.set_attn_implementation(NAME)
    if model.config._attn_implementation != NAME:
        raise ValueError(f"{type(model).__name__} cannot change its attention: {WAY_OUT}")
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = Linear
    return model


@torch.no_grad()
def continuation(model, prompt, count, forced=None):
    """Decodes greedily, or else the `forced` tokens. Returns the new tokens and all logits."""
    step = model(prompt, use_cache=True)
    tokens, logits = [], [step.logits]
    for i in range(count):
        tokens.append(step.logits[:, -1:].argmax(-1) if forced is None else forced[:, i : i + 1])
        step = model(tokens[-1], past_key_values=step.past_key_values, use_cache=True)
        logits.append(step.logits)
    return torch.cat(tokens, 1), torch.cat(logits, 1).float()


def compare(exact, prompt, count=8):
    """Returns our tokens, and the errors against float32 of our logits and torch's bfloat16."""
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
