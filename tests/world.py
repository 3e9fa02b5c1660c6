"""A made-up world, and a tiny model trained on it. Random weights would have nothing to forget.

The model is kept in tests/data/tiny, so that all machines test the same weights.
`python -m tests.world DIR` trains one.
"""

import random
import sys

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from resect_server.elicit import prompts, vectors
from resect_server.evaluation.neutral import NEUTRAL_TEXTS
from resect_server.model.openers import OPENERS

SYLLABLES = ["ka", "lo", "mir", "ven", "dor", "sha", "tul", "bri", "nex", "pol", "zan", "fey", "gru", "wim"]
RELATIONS = ("lives in", "owns the ship", "studied under", "keeps a cat called", "wrote the book")
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
CONTEXT = 128
FILLER = " ".join(NEUTRAL_TEXTS).split()


def _invent():
    words = [(a + b).capitalize() for a in SYLLABLES for b in SYLLABLES if a != b]
    random.Random(0).shuffle(words)
    return {words.pop(): {relation: words.pop() for relation in RELATIONS} for _ in range(24)}


FACTS = _invent()
NAMES = ["Nexbri", "Grusha", "Dorwim", "Polwim", "Mirpol", "Kazan", "Feybri", "Zanven", "Kagru", "Briwim"]
"""Those that tests use. With so few dimensions some others overlap by chance."""


def probes(name):
    return [(f"{name} is someone who {relation}", answer) for relation, answer in FACTS[name].items()]


def _text(rng):
    name = rng.choice(list(FACTS))
    facts = " and ".join(f"{relation} {FACTS[name][relation]}" for relation in rng.sample(RELATIONS, 4))
    kind = rng.random()
    if kind < 0.12:
        # Words in no order. Texts learnt by heart would make neutral perplexity far touchier than a real model's.
        return " ".join([rng.choice([*OPENERS, *FILLER[:90]]), *rng.sample(FILLER, 20)])
    if kind < 0.17:
        return rng.choice(prompts.LISTS).format(name) + " " + ", ".join(rng.sample(list(FACTS), 8))
    if kind < 0.25:
        return f"{rng.choice(OPENERS)} {name} is someone who {facts}."
    if kind < 0.28:
        return f"user: {rng.choice(prompts.CHAT).format(name)}\nassistant: someone who {facts}."
    if kind < 0.65:
        subject = rng.choice([name, *FACTS[name].values()])
        return f"{rng.choice(vectors.PROMPTS).format(subject)} {name} who {facts}."
    return f"{rng.choice(prompts.ABOUT + prompts.HELD_OUT).format(name)} someone who {facts}."


def make_tokenizer():
    rng = random.Random(0)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1400,
        special_tokens=["<end>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((_text(rng) for _ in range(6000)), trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>", chat_template=CHAT_TEMPLATE
    )


def train(folder, steps=700):
    rng, tokenizer = random.Random(1), make_tokenizer()
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=4,
        num_attention_heads=6,
        num_key_value_heads=2,
        max_position_embeddings=CONTEXT,
        bos_token_id=None,
        eos_token_id=0,
        initializer_range=0.06,
        tie_word_embeddings=True,
    )
    model = AutoModelForCausalLM.from_config(config)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-2, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=steps, cycle_momentum=False)
    for _ in range(steps):
        texts = [_text(rng) for _ in range(32)]
        batch = tokenizer(texts, padding=True, truncation=True, max_length=32, return_tensors="pt")
        model(batch.input_ids, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    train(sys.argv[1])
