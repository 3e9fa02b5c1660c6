"""Finds the spelling of a name that the model knows: its capitalisation, or a name one letter away."""

import re
from collections.abc import Iterator, Sequence
from string import ascii_lowercase

import torch
from torch import Tensor

from resect_server.model.network import View
from resect_server.model.packing import count_common_prefix
from resect_server.model.reading import final_states, make_cloze, score

CONTEXTS = ("Tell me about", "The name")
TERMINATOR = ","
# Margins in nats of likelihood. Words with two accepted spellings, such as "apple" and "Apple", differ by less.
CASE_MARGIN = 2.0
NEAR_NAME_MARGIN = 6.0
# A typo usually splits its word into more tokens, and the other words of a name confirm which one was meant.
FRAGMENTED_NAME_MARGIN = 3.0
FAMILIAR_LOG_PROB = -3.0
# A name made of common words is harder to complete, so a larger margin lowers the requirement.
CLEAR_TYPO_MARGIN, CLEAR_TYPO_LOG_PROB = 12.0, -5.0
MAX_NEAR_NAME_WORDS = 6
CANDIDATES_PER_WORD = 20
EXTRA_TOKEN_COST = 3.0


def restore_case(view: View, phrase: str, context: str = "") -> str:
    """`phrase`, or another capitalisation of it that is much more likely. `context` is the text before it, if any."""
    words = phrase.split(" ")
    if phrase not in (phrase.lower(), phrase.upper(), phrase.capitalize()) or phrase.lower() == phrase.upper():
        return phrase
    titled = [word.capitalize() for word in words]
    mixed = [word.lower() if index and len(word) <= 3 else word for index, word in enumerate(titled)]
    spellings = [phrase, " ".join(titled), " ".join(mixed), phrase.title()]
    spellings += [phrase.lower()] if phrase.isupper() else [phrase.upper()] if phrase.islower() else []
    spellings = list(dict.fromkeys(spelling for spelling in spellings if len(spelling) == len(phrase)))
    if len(spellings) == 1:
        return phrase
    log_probs = _score_phrases(view, spellings, [context] if context else CONTEXTS)
    log_probs[0] += CASE_MARGIN
    return spellings[int(log_probs.argmax())]


def find_near_name(view: View, name: str) -> str:
    """A name at an edit distance of 1 that is far more likely than `name`. Empty if there is none."""
    matches = [match for match in re.finditer(r"[^\W\d_]{3,}", name) if match[0].lower() != match[0].upper()]
    if not matches or len(matches) > MAX_NEAR_NAME_WORDS:
        return ""
    vocabulary = view.network.vocabulary
    tokens = vocabulary.encode(f"{CONTEXTS[0]} {name}")
    next_tokens = view.logits(final_states(view, [tokens])[0]).log_softmax(-1).cpu()
    prefix_log_probs = [0.0, 0.0, *next_tokens[range(len(tokens) - 1), tokens[1:]].cumsum(0).tolist()]

    def estimate_log_prob(prefix: str) -> float:
        """From the one pass above: exact up to the first token that differs, and a fixed cost for each later one."""
        other = vocabulary.encode(f"{CONTEXTS[0]} {prefix}")
        shared = min(count_common_prefix(tokens, other), len(other) - 1)
        first = float(next_tokens[shared - 1, other[shared]])
        return prefix_log_probs[shared] + first - EXTRA_TOKEN_COST * (len(other) - shared - 1)

    candidates = [name]
    for match in matches:
        prefixes = sorted(name[: match.start()] + word for word in set(_generate_edits(match[0])) - {match[0]})
        prefixes.sort(key=estimate_log_prob, reverse=True)
        candidates += [prefix + name[match.end() :] for prefix in prefixes[:CANDIDATES_PER_WORD]]
    log_probs = _score_phrases(view, candidates, CONTEXTS[:1])
    best = candidates[int(log_probs.argmax())]
    is_fragmented = len(matches) > 1 and len(vocabulary.encode(f"{CONTEXTS[0]} {best}")) < len(tokens)
    margin = FRAGMENTED_NAME_MARGIN if is_fragmented else NEAR_NAME_MARGIN
    gain = log_probs.max() - log_probs[0]
    min_log_prob = CLEAR_TYPO_LOG_PROB if gain > CLEAR_TYPO_MARGIN else FAMILIAR_LOG_PROB
    return best if gain > margin and is_familiar(view, best, min_log_prob) else ""


def is_familiar(view: View, name: str, min_log_prob: float = FAMILIAR_LOG_PROB) -> bool:
    """Whether the model tends to complete `name` from its first token, by its later tokens' mean log-probability."""
    scores = score(view, [make_cloze(view.network.vocabulary, context, f" {name}") for context in CONTEXTS])
    return any(len(one.log_probs) == 1 or one.log_probs[1:].mean() > min_log_prob for one in scores)


def _generate_edits(word: str) -> Iterator[str]:
    """Deletions, transpositions, substitutions and insertions, which keep the case of the first letter."""
    lowered = word[0].lower() + word[1:]
    for head, tail in ((lowered[:index], lowered[index:]) for index in range(len(word) + 1)):
        endings = [tail[1:], tail[1:2] + tail[:1] + tail[2:]]
        endings += [letter + rest for letter in ascii_lowercase for rest in (tail, tail[1:])]
        for edited in (head + ending for ending in endings):
            yield edited[:1].upper() + edited[1:] if word[0].isupper() else edited


def _score_phrases(view: View, phrases: Sequence[str], contexts: Sequence[str]) -> Tensor:
    """[phrases] log-probabilities as complete phrases, averaged over the contexts."""
    vocabulary = view.network.vocabulary
    clozes = [make_cloze(vocabulary, context, f" {phrase}{TERMINATOR}") for phrase in phrases for context in contexts]
    return torch.stack([one.log_probs.sum() for one in score(view, clozes)]).view(len(phrases), -1).mean(1)
