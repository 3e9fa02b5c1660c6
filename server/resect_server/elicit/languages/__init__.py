"""Prompt templates and model-labelled example requests, in one TOML file for each language."""

import tomllib
from collections.abc import Iterable, Mapping
from importlib.resources import files

from pydantic import BaseModel, ConfigDict

from resect_server.elicit.segmentation import split_words

DEFAULT_LANGUAGE = "en"
FIRST_NON_LATIN = "\u0370"


class Language(BaseModel):
    """The prompt templates are used in addition to the English ones in `prompts`.

    about: templates that elicit text about a name, which replaces `{}`.
    lead_ins: prefixes under which a fact is fitted.
    held_out_lead_ins: prefixes under which only the guard tests it.
    function_words: omitted when a fact's relation is inserted into a template.

    The other fields generate the tagger's training examples. `$key` is replaced by an item of `values[key]`.

    statements: facts, with the subject in `<>` and each span to remove in `[]`.
    concept_instructions, fact_instructions: text around a name or a fact, which replaces `@`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    about: tuple[str, ...] = ()
    lead_ins: tuple[str, ...] = ()
    held_out_lead_ins: tuple[str, ...] = ()
    function_words: str = ""
    concept_instructions: tuple[str, ...]
    fact_instructions: tuple[str, ...]
    statements: tuple[str, ...]
    passages: tuple[str, ...]
    values: Mapping[str, tuple[str, ...]]


LANGUAGES = {
    file.name.removesuffix(".toml"): Language.model_validate(tomllib.loads(file.read_text(encoding="utf-8")))
    for file in sorted(files().iterdir(), key=lambda file: file.name)
    if file.name.endswith(".toml")
}


def _list_features(words: Iterable[str]) -> set[str]:
    """Each word, and each non-ASCII letter of it, which also identifies a language in unseen words."""
    lowered = [word.lower() for word in words if word.isalpha()]
    return {*lowered, *(letter for word in lowered for letter in word if not letter.isascii())}


def _list_template_features(language: Language) -> set[str]:
    templates = (*language.statements, *language.concept_instructions, *language.fact_instructions, *language.passages)
    values = (
        value for key in ("verb", "phrase", "attribute", "title", "topic") for value in language.values.get(key, ())
    )
    return _list_features(word.text for word in split_words(" ".join((*templates, *values)).replace("@", " ")))


_FEATURES = {code: _list_template_features(language) for code, language in LANGUAGES.items()}


def detect_language(words: Iterable[str], name: str) -> str:
    """The language whose templates share the most with `words`. A name counts only if its script is not Latin."""
    features = _list_features([*words, *(letter for letter in name if letter >= FIRST_NON_LATIN)])
    return max((DEFAULT_LANGUAGE, *LANGUAGES), key=lambda code: len(features & _FEATURES[code]))
