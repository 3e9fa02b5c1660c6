"""Labels each word of a request with its role. The tagger is fitted to each model's hidden states once, then cached."""

import hashlib
import math
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, gelu, layer_norm, pad

from resect_server.elicit import crf
from resect_server.elicit.segmentation import Word, split_words
from resect_server.elicit.tagger_examples import Example, Label, generate_examples
from resect_server.model.calibration import Calibration, cached
from resect_server.model.network import View
from resect_server.model.reading import Cloze, activations, perplexity, score
from resect_server.progress import Report

RECIPE = 1
"""Part of the cache key. Increment it when a change to this module or to `crf` changes the fitted weights."""

STAGE = "calibrating on example requests"
# Keeps the request away from position 0, an attention sink.
CARRIER = "Note: "
DEPTHS = (0.15, 0.35, 0.55)
COMPONENT_COUNT = 320
HIDDEN_WIDTH = 48
HASH_BUCKETS = 1 << 13
MAX_PARTICLE_LENGTH = 3
EXAMPLES_PER_PASS = 128
VALIDATION_STRIDE = 40
MAX_ENTROPY_SHARE = 0.8
# Chosen on the `tune` rows of benchmarks/data/requests.tsv.
MEMBER_COUNT = 3
EPOCH_COUNT = 12
BATCH_SIZE = 64
LEARNING_RATE = 0.02
WEIGHT_DECAY = 0.3
DROPOUT = 0.3
SPELLING_SHARE = 0.2


@dataclass(frozen=True)
class Tagger:
    """A network with one hidden layer, which gives the emission scores of a conditional random field.

    mean, projection: reduce a word's hidden states to their principal components. Empty if only spelling is used.
    dense, lexical: [features, hidden] weights of those components and of hashed spelling features.
    output: [hidden, labels].
    transitions: the weights of the random field's transitions.
    """

    mean: Tensor
    projection: Tensor
    dense: Tensor
    lexical: Tensor
    output: Tensor
    transitions: Tensor

    def score_words(self, view: View, text: str) -> Tensor:
        """[words, labels] emission scores."""
        hashes = _hash_spellings(split_words(text))
        states = _read_word_states(view, [text])[0] if len(self.mean) else torch.zeros(len(hashes), 0)
        features, layers = _project(states, self.mean, self.projection), (self.dense, self.lexical, self.output)
        # The states can mislead on text unlike the examples, so the scores from spelling alone are mixed in.
        both, spelling = (_compute_scores(one, hashes, layers, torch.ones_like) for one in (features, 0 * features))
        return both.lerp(spelling, SPELLING_SHARE)


def load_tagger(base: View, calibration: Calibration, report: Report) -> Tagger:
    examples = generate_examples()

    def fit_on_spelling() -> dict[str, Tensor]:
        return vars(_fit_tagger(examples, [torch.zeros(len(example.labels), 0) for example in examples], 1))

    def fit() -> dict[str, Tensor]:
        report(STAGE, 0.0)
        if not _predicts_examples(base, examples):
            # This tagger does not depend on the model, so all such models share one file.
            return cached(calibration.path.with_stem(f"tagger-{key}"), fit_on_spelling)
        states: list[Tensor] = []
        for batch in batched(examples, EXAMPLES_PER_PASS, strict=False):
            states += _read_word_states(base, [example.text for example in batch])
            report(STAGE, len(states) / len(examples))
        return vars(_fit_tagger(examples, states, MEMBER_COUNT))

    key = hashlib.sha256(repr((RECIPE, examples)).encode()).hexdigest()[:12]
    return Tagger(**cached(calibration.path_for("tagger", key), fit))


def _predicts_examples(base: View, examples: Sequence[Example]) -> bool:
    """Whether the model is clearly better than chance on the examples. If not, its states say nothing about them."""
    vocabulary = base.network.vocabulary
    texts = [vocabulary.encode(CARRIER + one.text)[: vocabulary.context] for one in examples[::VALIDATION_STRIDE]]
    entropy = math.log(perplexity(score(base, [Cloze(text, 1) for text in texts])))
    return entropy < MAX_ENTROPY_SHARE * math.log(vocabulary.size)


def _read_word_states(view: View, texts: Sequence[str]) -> list[Tensor]:
    """For each text, [words, depths * width] normalised hidden states at the last token of each word."""
    network, encode = view.network, view.network.vocabulary.encode
    sequences = [encode(CARRIER + text)[: network.context] for text in texts]
    modules = [network.layers[int(depth * len(network.layers))].module for depth in DEPTHS]
    by_text = zip(*activations(view, sequences, modules, outputs=True), strict=True)
    word_states = []
    for text, tokens, layers in zip(texts, sequences, by_text, strict=True):
        ends = [min(len(encode(CARRIER + text[: word.end])), len(tokens)) - 1 for word in split_words(text)]
        states = [layer_norm(layer[ends].float(), layer.shape[1:]) for layer in layers]
        word_states.append(torch.cat(states, 1).cpu().nan_to_num())
    return word_states


def _project(states: Tensor, mean: Tensor, projection: Tensor) -> Tensor:
    """A causal model's state depends only on the preceding words, so each word also gets the next word's."""
    components = (states - mean) @ projection
    return torch.cat([components, pad(components[1:], (0, 0, 0, 1))], 1)


def _compute_scores(
    features: Tensor, hashes: Tensor, layers: Sequence[Tensor], draw_mask: Callable[[Tensor], Tensor]
) -> Tensor:
    dense, lexical, output = layers
    spelling = embedding_bag(hashes, lexical, mode="sum", per_sample_weights=draw_mask(hashes.float()))
    hidden = gelu((features * draw_mask(features)) @ dense + spelling)
    return (hidden * draw_mask(hidden)) @ output


def _get_shape(word: str) -> str:
    """The word's sequence of character classes: "Ab0" has the shape "Xx9"."""
    tests = (("X", str.isupper), ("x", str.islower), ("9", str.isdigit), ("o", str.isalpha))
    classes = (next((name for name, test in tests if test(character)), character) for character in word)
    return re.sub(r"(.)\1+", r"\1", "".join(classes))[:4]


def _hash_spellings(words: Sequence[Word]) -> Tensor:
    """[words, features] buckets. They describe the spelling of each word and of the two on either side."""
    is_lowercase = all(word.text == word.text.lower() for word in words)
    shapes = ["^", "^", *(f"{_get_shape(word.text)}{is_lowercase:d}" for word in words), "$", "$"]
    texts = ["^", "^", *(word.text.casefold() for word in words), "$", "$"]
    # Names and titles seldom contain a long lowercase word, and sentences usually do.
    is_plain = [word.text.islower() and len(word.text) > MAX_PARTICLE_LENGTH for word in words]
    rows = []
    for index in range(len(words)):
        shape, text = shapes[index : index + 5], texts[index : index + 5]
        features: list[object] = [
            *shape,
            *text,
            shape[1:3],
            shape[2:4],
            shape[1:4],
            (text[2], shape[3]),
            (text[1], shape[2]),
        ]
        features += [words[index].text.casefold()[-2:], (shape[2], any(is_plain[1:index]), any(is_plain[index + 1 :]))]
        rows.append([zlib.crc32(repr(feature).encode()) % HASH_BUCKETS for feature in enumerate(features)])
    return torch.tensor(rows)


def _fit_tagger(examples: Sequence[Example], states: Sequence[Tensor], member_count: int) -> Tagger:
    """An ensemble, as one network whose hidden layer holds every member's. A single fit varies with its seed."""
    generator = torch.Generator().manual_seed(0)
    mean, projection = _fit_components(torch.cat(list(states)), generator)
    rows = [
        (_project(one, mean, projection), _hash_spellings(split_words(example.text)), torch.tensor(example.labels))
        for example, one in zip(examples, states, strict=True)
    ]
    members = (_fit_member(rows, generator) for _ in range(member_count))
    dense, lexical, output, transitions = map(list, zip(*members, strict=True))
    weights = torch.cat(dense, 1), torch.cat(lexical, 1), torch.cat(output) / member_count
    return Tagger(mean, projection, *weights, torch.stack(transitions).mean(0))


def _fit_components(states: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The mean and a partly whitening projection, by randomised SVD: the exact one is cubic in the model's width."""
    mean = states.mean(0)
    centered = states - mean
    sketch = torch.randn(len(mean), min(len(mean), 2 * COMPONENT_COUNT), generator=generator)
    basis = torch.linalg.qr(centered.T @ (centered @ sketch)).Q
    reduced = centered @ basis
    variances, axes = (part[..., -COMPONENT_COUNT:] for part in torch.linalg.eigh(reduced.T @ reduced / len(states)))
    return mean, (basis @ axes / (variances + variances.mean()).sqrt()).contiguous()


def _fit_member(rows: Sequence[tuple[Tensor, Tensor, Tensor]], generator: torch.Generator) -> list[Tensor]:
    """Maximises the likelihood of each row's labels. Returns the dense, lexical, output and transition weights."""
    weights = [
        torch.zeros(rows[0][0].shape[1], HIDDEN_WIDTH),
        torch.zeros(HASH_BUCKETS, HIDDEN_WIDTH),
        torch.randn(HIDDEN_WIDTH, len(Label), generator=generator) / HIDDEN_WIDTH**0.5,
        torch.zeros(crf.STATE_COUNT + 1, crf.STATE_COUNT + 1),
    ]
    *layers, transitions = (weight.requires_grad_() for weight in weights)

    def draw_mask(values: Tensor) -> Tensor:
        return torch.empty_like(values).bernoulli_(1 - DROPOUT, generator=generator) / (1 - DROPOUT)

    orders = (torch.randperm(len(rows), generator=generator).tolist() for _ in range(EPOCH_COUNT))
    batches = [[rows[i] for i in batch] for order in orders for batch in batched(order, BATCH_SIZE, strict=False)]
    optimizer = torch.optim.AdamW(weights, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for batch in batches:
        features, hashes, labels = (torch.cat(column) for column in zip(*batch, strict=True))
        lengths = [len(row_labels) for *_, row_labels in batch]
        features[: sum(lengths[: round(SPELLING_SHARE * len(batch))])] = 0
        crf.compute_loss(_compute_scores(features, hashes, layers, draw_mask), labels, lengths, transitions).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return [weight.detach() for weight in weights]
