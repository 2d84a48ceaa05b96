import sys
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1] / "ops"))
from models_kit import kernel_calls, tiny, transformers  # noqa: F401

from examples import language_model


def test_it_continues_the_prompt_as_float32_does(kernel_calls, tmp_path, capsys):  # noqa: F811
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(64)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    (model := tiny("Llama")).save_pretrained(tmp_path)

    language_model.main(tmp_path, "w5 w9 w2")
    tokens = torch.tensor([int(word[1:]) for word in capsys.readouterr().out.split()[-11:]])
    logits = model.float()(tokens[None]).logits[0, 2:-1]
    assert tokens[:3].tolist() == [5, 9, 2]
    assert (logits.amax(1) - logits[range(8), tokens[3:]]).max() < 0.1
    assert len(kernel_calls["attention"]) == 8
