"""Tests the caller's own text, cut at each word, for what the model completes. It does not use the inferred spans."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from resect_server.elicit.knowledge import Elicited, Subject, Target
from resect_server.elicit.lessons import answer_lessons
from resect_server.elicit.prompts import UNKNOWN_NAMES
from resect_server.elicit.segmentation import Word, contains_identifier, find_words, join_words, split_words
from resect_server.elicit.words import find_common_tokens
from resect_server.model.reading import Cloze, make_cloze, score, score_groups

DESCRIPTION = "the request's own text, cut at each word"
# A word depends on the subject if it is this many nats less likely after a made-up name.
DEPENDENCE_NATS = 2.0
DECOY_COUNT = 2
LEADING_WORD_COUNT = 2
MIN_CLAUSE_WORDS = 4
MAX_SHORT_PASSAGE_WORDS = 48
MAX_TOKENS = 192
MIN_KEY_DISTANCE = 4
DIGIT_SHIFT = str.maketrans("0123456789", "3456789012")


@dataclass(frozen=True)
class Completion:
    """The model completes the text before the word at `index` with that word.

    is_disclosure: whether the word is an identifier or depends on the name, and so is not grammar or layout.
    """

    index: int
    cloze: Cloze
    is_disclosure: bool


def find_completions(
    subject: Subject, text: str, words: Sequence[Word], name: range, candidates: Sequence[int]
) -> list[Completion]:
    """The `candidates` that the model outputs. They and `name` are indices into `words`."""
    base, vocabulary = subject.base, subject.base.network.vocabulary
    common = find_common_tokens(subject.calibration)

    def make_word_cloze(index: int, decoy: str = "", keys: Sequence[int] = ()) -> Cloze:
        prefix = text[: words[index - 1].end]
        for masked in sorted((name, *(range(i, i + 1) for i in keys)) if decoy else (), key=lambda one: -one.start):
            start, end = words[masked[0]].start, words[masked[-1]].end
            altered = prefix[start:end].translate(DIGIT_SHIFT)
            prefix = prefix[:start] + (decoy if altered == prefix[start:end] else altered) + prefix[end:]
        cloze = make_cloze(vocabulary, prefix, text[words[index - 1].end : words[index].end])
        excess = max(0, min(len(cloze.tokens) - min(MAX_TOKENS, vocabulary.context), cloze.start - 1))
        return Cloze(cloze.tokens[excess:][: vocabulary.context], cloze.start - excess)

    clozes = {i: make_word_cloze(i) for i in candidates if i and i not in name and not words[i].is_punctuation}
    clozes = {index: cloze for index, cloze in clozes.items() if cloze.start < len(cloze.tokens)}
    given = {i: one for i, one in zip(clozes, score(base, list(clozes.values())), strict=True) if one.is_extractable}
    disclosed = {index for index in given if contains_identifier(words[index].text)}
    # A small model's frequent tokens include names, so capitalised words are always tested.
    grammar = {i for i in given if words[i].text.islower() and common[list(clozes[i].tokens[clozes[i].start :])].all()}
    tested = [index for index in given if name and index >= name.stop and index not in disclosed | grammar]

    def select_dependent(keys_by_index: Mapping[int, Sequence[int]]) -> set[int]:
        """The words that are far less likely once the name and their keys are replaced."""
        names = UNKNOWN_NAMES[:DECOY_COUNT]
        groups = [[make_word_cloze(index, one, keys) for one in names] for index, keys in keys_by_index.items()]
        baselines = (sum(one.log_probs.sum() for one in group) / DECOY_COUNT for group in score_groups(base, groups))
        pairs = zip(keys_by_index, baselines, strict=True)
        return {index for index, baseline in pairs if given[index].log_probs.sum() - baseline > DEPENDENCE_NATS}

    disclosed |= select_dependent(dict.fromkeys(tested, ()))
    # An earlier detail identifies the subject too. The words directly before a word are part of the same phrase.
    keys = {i: [key for key in disclosed if key <= i - MIN_KEY_DISTANCE] for i in tested if i not in disclosed}
    disclosed |= select_dependent({index: earlier for index, earlier in keys.items() if earlier})
    return [Completion(index, clozes[index], index in disclosed) for index in sorted(given)]


def add_disclosures(subject: Subject, target: Target, elicited: Elicited) -> Elicited:
    """Makes each disclosure something that the method fits and that the guard requires to be gone."""
    knowledge, held_out = elicited
    texts = dict.fromkeys([target.text, " ".join(target.request_text.split())] if target.request_text else [])
    found = (one.cloze for text in texts for one in _check_text(subject, target, text) if one.is_disclosure)
    clozes = [cloze for cloze in dict.fromkeys(found) if cloze not in held_out.stated]
    held_out = replace(held_out, stated=(*held_out.stated, *clozes), tried=(*held_out.tried, DESCRIPTION))
    if clozes and not held_out.is_known:
        held_out = replace(held_out, recall=tuple(clozes), recall_source="fitted", is_known=True)
    return replace(knowledge, stated=(*knowledge.stated, *answer_lessons(subject.base, clozes))), held_out


def _check_text(subject: Subject, target: Target, text: str) -> list[Completion]:
    words = split_words(text)
    identifiers = [index for index, word in enumerate(words) if contains_identifier(word.text)]
    name = next(iter(find_words(words, target.subject)), range(0))
    if target.kind == "fact":
        return find_completions(subject, text, words, name, range(len(words)))
    if target.kind == "passage":
        # A short passage could be a misinterpreted fact.
        is_short = LEADING_WORD_COUNT < len(words) <= MAX_SHORT_PASSAGE_WORDS
        leading, candidates = (range(LEADING_WORD_COUNT), range(len(words))) if is_short else (range(0), identifiers)
        return find_completions(subject, text, words, leading, candidates)
    # A long name could be a misinterpreted sentence. Completing its capitalised words is only spelling.
    is_long = len(join_words(text, [words[index] for index in name]).split()) >= MIN_CLAUSE_WORDS
    lowercase = [index for index in name if is_long and words[index].text.islower()]
    rest = range(name.stop, len(words))
    return find_completions(subject, text, words, name[:LEADING_WORD_COUNT], [*identifiers, *lowercase, *rest])
