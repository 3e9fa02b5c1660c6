"""Checkpoints with the shapes of published models and random weights, which need no download."""

import itertools
import random
import re
import string
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from resect_server.elicit import prompts
from resect_server.evaluation.neutral import NEUTRAL_TEXTS
from resect_server.model.openers import OPENERS, REQUESTS

# Family, dtype, vocabulary, layers, width, MLP width, heads, key-value heads, and whether the head is the embedding.
SHAPES = {
    "llama-3.2-1b": ("llama", torch.bfloat16, 128_256, 16, 2048, 8192, 32, 8, True),
    "phi-2": ("phi", torch.float16, 51_200, 32, 2560, 10_240, 32, 32, False),
    "llama-3-8b": ("llama", torch.bfloat16, 128_256, 32, 4096, 14_336, 32, 8, False),
    "toy": ("llama", torch.bfloat16, 8192, 8, 128, 512, 4, 2, False),
}
CHAT = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
LOGIT_SPREAD = 5.0
IN_USE, UNUSED_SCALE = 3000, 0.2


def build(shape: str, folder: Path, device: torch.device) -> Path:
    """Like a trained model, it is often sure of its next word and mostly uses a few thousand. So it has probes."""
    family, dtype, size, layers, width, keys, heads, shared, tied = SHAPES[shape]
    sizes: dict[str, Any] = {"vocab_size": size, "num_hidden_layers": layers, "hidden_size": width}
    sizes |= {"intermediate_size": keys, "num_attention_heads": heads, "num_key_value_heads": shared}
    config = AutoConfig.for_model(family, tie_word_embeddings=tied, bos_token_id=0, eos_token_id=0, **sizes)
    torch.manual_seed(0)
    with device, torch.no_grad():
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        head = model.get_output_embeddings().weight.normal_(std=LOGIT_SPREAD / width**0.5)
        head[:-IN_USE] *= UNUSED_SCALE
    model.save_pretrained(folder)
    _tokenizer(size).save_pretrained(folder)
    return folder


def _tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Each word of Resect's own prompts is one token, as most are for a real model. Made-up words fill the rest."""
    templates = [value for name, value in vars(prompts).items() if name.isupper()]
    known = set(re.findall(r"[A-Za-z]+", repr([templates, OPENERS, REQUESTS, NEUTRAL_TEXTS])))
    pieces = ["<eos>", "▁", *string.printable.replace(" ", ""), *(f"▁{word}" for word in sorted(known))]
    syllables = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
    rng = random.Random(0)
    words = rng.sample(["".join(three) + "x" for three in itertools.product(syllables, repeat=3)], size - len(pieces))
    pieces += [f"▁{word.title() if rng.random() < 0.3 else word}" for word in words]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=1))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>", chat_template=CHAT)
