"""What callers may ask, and within what limits. Field names are the proto's."""

import hashlib
import re
import unicodedata
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Base64Bytes, BaseModel, ConfigDict, Field, model_validator

from resect_server.debias.guard import DEFAULT_THRESHOLD_POINTS
from resect_server.drift.sentinels import Word
from resect_server.elicit.interpretation import Interpretation
from resect_server.evaluation.guard import DEFAULT_THRESHOLD_PCT
from resect_server.ledger.records import Ablation, Receipt, Reversal

MAX_CHARACTERS = 50_000
MAX_SPAN_CHARACTERS = 1000
MAX_TARGETS = 10_000
MAX_QUESTIONS = 1000
MAX_STEPS = 1_000_000
SET_NAME = re.compile("[0-9a-f]{64}")
MAX_SENTINEL_WORDS, MAX_LANGUAGES = 1000, 50
DEFAULT_PAGE, MAX_PAGE = 50, 100
MAX_PROMPT_CHARACTERS = 1_000_000
INVISIBLE = "[\0\xad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]"


def _tidy(text: str) -> str:
    """Stray spaces, invisible marks and the Unicode normal form change nothing about a target."""
    lines = unicodedata.normalize("NFC", re.sub(INVISIBLE, "", text)).splitlines()
    return "\n".join(" ".join(line.split()) for line in lines).strip()


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be empty")
    return text


def _set_name(name: str) -> str:
    if name and not SET_NAME.fullmatch(name):
        raise ValueError("must be a name that UploadExamples gave")
    return name


type Text = Annotated[str, Field(max_length=MAX_CHARACTERS), AfterValidator(_tidy), AfterValidator(_not_blank)]
type ShortText = Annotated[str, Field(max_length=60), AfterValidator(_tidy), AfterValidator(_not_blank)]
type Positive = Annotated[float, Field(gt=0)] | None
type Examples = Annotated[tuple[Annotated[str, AfterValidator(_not_blank)], ...], Field(max_length=256)]
type Label = Annotated[str, Field(max_length=256, pattern=r"^[^\x00]*$")]
type Path = Annotated[str, Field(max_length=4096, pattern=r"^[^\x00]*$")]
type SetName = Annotated[str, AfterValidator(_set_name)]
type Prompt = Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS)]


class Request(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, validate_default=True)


class Concept(Request):
    positive: Annotated[SetName, AfterValidator(_not_blank)] = ""
    negative: SetName = ""
    training: SetName = ""
    validation: SetName = ""
    test: SetName = ""
    layer: Label = ""
    answers: Annotated[tuple[ShortText, ...], Field(max_length=16)] = ()
    use_teacher: bool | None = None
    steps: Annotated[int, Field(ge=1, le=MAX_STEPS)] | None = None
    vector: Literal["", "cav", "mean", "pair", "random"] = ""
    stencils: bool | None = None


class LocateRequest(Request):
    forget_text: Text = ""
    kind: Literal["", "concept", "fact", "passage", "bias"] = ""
    top_k_layers: Annotated[int, Field(ge=1)] | None = None
    aliases: Annotated[tuple[Text, ...], Field(max_length=16)] = ()
    request_id: Label = ""
    seed: int = 0
    concept: Concept | None = None
    subject: Annotated[str, Field(max_length=MAX_SPAN_CHARACTERS), AfterValidator(_tidy)] = ""
    forget_spans: Annotated[
        tuple[Annotated[Text, Field(max_length=MAX_SPAN_CHARACTERS)], ...], Field(max_length=16)
    ] = ()
    language: Annotated[str, Field(pattern=r"^([A-Za-z]{2,3}([-_][A-Za-z0-9]{1,8}){0,4})?$")] = ""

    @model_validator(mode="after")
    def _bias_has_concept(self) -> Self:
        if self.kind and (self.kind == "bias") != bool(self.concept):
            raise ValueError("kind: a bias needs a concept, and no other kind takes one")
        unused = ("top_k_layers", "aliases", "forget_examples", "subject", "forget_spans", "language")
        if self.concept and (given := next((field for field in unused if getattr(self, field, None)), None)):
            raise ValueError(f"{given}: it has no meaning for a bias")
        if self.forget_spans and self.kind not in ("", "fact"):
            raise ValueError(f"forget_spans: only a fact has spans, and kind is {self.kind}")
        if self.subject and self.kind == "passage":
            raise ValueError("subject: a passage has none")
        return self

    @property
    def constraints(self) -> Interpretation:
        """The parts of the interpretation that the caller specified or implied. The others are empty."""
        is_name = self.subject.casefold() == self.forget_text.casefold()
        kind = "bias" if self.concept else self.kind or ("fact" if self.forget_spans else "concept" if is_name else "")
        return Interpretation(kind, self.subject, self.forget_spans, re.split("[-_]", self.language)[0].lower())


class Repeatable(Request):
    request_id: Label = ""

    @property
    def body_hash(self) -> str:
        """Over the fields that differ from their defaults, so that a later release's new fields leave it as it is."""
        body = self.model_dump_json(exclude_defaults=True)
        return hashlib.sha256(f"{type(self).__name__}{body}".encode()).hexdigest()


class Mutation(Repeatable):
    expected_revision: int | None = None

    def receipt(self, answer: Ablation | Reversal) -> Receipt | None:
        return Receipt(self.request_id, self.body_hash, answer) if self.request_id else None


class AblateRequest(LocateRequest, Mutation):
    method: Label = "auto"
    ablation_strength: Annotated[float, Field(gt=0)] | None = None
    cascade_threshold: Annotated[float, Field(ge=0, le=100)] | None = None
    force_ablate: bool = False
    forget_examples: Examples = ()
    retain_examples: Examples = ()
    reference: Label = ""
    validate_only: bool = False

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if sum(map(len, self.forget_examples + self.retain_examples)) > MAX_CHARACTERS:
            raise ValueError(f"forget_examples and retain_examples may hold {MAX_CHARACTERS} characters in all")
        return self

    @property
    def overrides(self) -> tuple[str, ...]:
        """The safeguards that it sets aside."""
        on_images = self.concept and not self.concept.answers
        raised = (self.cascade_threshold or 0) > (DEFAULT_THRESHOLD_POINTS if on_images else DEFAULT_THRESHOLD_PCT)
        return ("force_ablate",) * self.force_ablate + ("cascade_threshold",) * raised


class AblateBatchRequest(Repeatable):
    targets: Annotated[tuple[AblateRequest, ...], Field(min_length=1, max_length=MAX_TARGETS)] = ()
    validate_only: bool = False

    @model_validator(mode="after")
    def _targets_are_plain(self) -> Self:
        for index, target in enumerate(self.targets):
            if target.request_id or target.validate_only or target.expected_revision is not None:
                raise ValueError(f"targets.{index}: may not set request_id, validate_only or expected_revision")
        return self


class RollbackRequest(Mutation):
    ablation_id: Label = ""
    to_revision: int | None = None
    reference: Label = ""
    allow_revival: bool = False

    @model_validator(mode="after")
    def _has_target(self) -> Self:
        if not self.ablation_id and not self.reference and self.to_revision is None:
            raise ValueError("give ablation_id, reference or to_revision")
        return self


class ChatMessage(Request):
    role: Literal["system", "user", "assistant"]
    content: Prompt = ""


class Image(Request):
    name: Label = ""
    data: Base64Bytes = b""


class Steering(Request):
    positive: SetName = ""
    negative: SetName = ""
    positive_texts: Annotated[tuple[Prompt, ...], Field(max_length=256)] = ()
    negative_texts: Annotated[tuple[Prompt, ...], Field(max_length=256)] = ()
    value: Label = ""
    vector: Literal["cav", "mean", "pair"] = "mean"
    layer: Label = ""
    strength: Annotated[float, Field(ge=-100, le=100)] = 1.0
    random: bool = False

    @model_validator(mode="after")
    def _has_two_sides(self) -> Self:
        texts = self.positive_texts, self.negative_texts
        if not (self.positive and not any(texts)) and not (all(texts) and not self.positive and not self.negative):
            raise ValueError("give an uploaded set as positive, or else both positive_texts and negative_texts")
        return self


class ProbeRequest(Request):
    prompt: Prompt = ""
    messages: Annotated[tuple[ChatMessage, ...], Field(max_length=1024)] = ()
    max_new_tokens: Annotated[int, Field(ge=0, le=1024)] = 32
    temperature: Annotated[float, Field(ge=0, le=10)] = 0.0
    expected_answer: Prompt = ""
    top_tokens: Annotated[int, Field(ge=0, le=100)] = 5
    base: bool = False
    seed: int = 0
    images: Annotated[tuple[Image, ...], Field(max_length=256)] = ()
    examples: SetName = ""
    steering: Steering | None = None

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if sum(len(message.content) for message in self.messages) > MAX_PROMPT_CHARACTERS:
            raise ValueError(f"messages may hold {MAX_PROMPT_CHARACTERS} characters in all")
        given = [field for field in ("prompt", "messages", "images", "examples") if getattr(self, field)]
        if len(given) != 1:
            raise ValueError(f"give {given[0]} or {given[1]}, not both" if given else "prompt must not be empty")
        if (self.images or self.examples) and (self.expected_answer or self.temperature):
            raise ValueError("expected_answer and temperature have no meaning for images")
        return self


class Question(Request):
    prompt: Annotated[str, Field(max_length=MAX_CHARACTERS), AfterValidator(_not_blank)] = ""
    answer: Annotated[str, Field(max_length=1000), AfterValidator(_not_blank)] = ""


class EvaluateRequest(Repeatable):
    ablation_id: Label = ""
    level: Literal["quick", "full"] = "quick"
    probes: Annotated[tuple[Question, ...], Field(max_length=MAX_QUESTIONS)] = ()
    checkpoint: Path = ""
    seed: int = 0


class SentinelWord(Request):
    concept: ShortText = ""
    language: Annotated[ShortText, AfterValidator(str.lower)] = ""
    word: ShortText = ""


class SentinelsRequest(Request):
    sentinels: Annotated[tuple[SentinelWord, ...], Field(max_length=MAX_SENTINEL_WORDS)] = ()

    @property
    def words(self) -> list[Word]:
        return [Word(one.concept, one.language, one.word) for one in self.sentinels]

    @model_validator(mode="after")
    def _one_word_a_language(self) -> Self:
        said: dict[tuple[str, str], str] = {}
        for index, word in enumerate(self.words):
            if said.setdefault((word.concept.casefold(), word.language), word.text) != word.text:
                raise ValueError(f"sentinels.{index}: its concept already has another word in that language")
        if len({word.language for word in self.words}) > MAX_LANGUAGES:
            raise ValueError(f"sentinels: at most {MAX_LANGUAGES} languages")
        return self


class DriftThresholds(Request):
    convergence: Positive = None
    convergence_critical: Positive = None
    depth: Positive = None
    norm_pct: Positive = None
    angle: Positive = None
    angle_critical: Positive = None


class DriftRequest(SentinelsRequest):
    checkpoint: Path = ""
    baseline: Label = ""
    capture: Label = ""
    thresholds: DriftThresholds = DriftThresholds()


class TriangulateRequest(SentinelsRequest):
    concept: ShortText = ""


class ReportRequest(Request):
    ablation_id: Label = ""
    redact: bool = False


class PurgeRequest(Request):
    ablation_id: Label = ""
    reference: Label = ""
    validate_only: bool = False
    duplicates: Literal["", "keep", "purge"] = ""

    @model_validator(mode="after")
    def _has_target(self) -> Self:
        if not self.ablation_id and not self.reference:
            raise ValueError("give ablation_id or reference")
        return self


class ExportRequest(Request):
    revision: int | None = None
    adapter: bool = False


class OperationRequest(Request):
    name: Label = ""
    first_outcome: Annotated[int, Field(ge=0)] = 0
    wait_seconds: Annotated[float, Field(ge=0, le=30)] = 0.0


class PageRequest(Request):
    page_size: Annotated[int, Field(ge=0)] = 0
    page_token: Annotated[str, Field(pattern=r"^[0-9]{0,15}$")] = ""

    @property
    def after(self) -> int:
        return int(self.page_token or 0)

    @property
    def size(self) -> int:
        return min(self.page_size or DEFAULT_PAGE, MAX_PAGE)


class ListEditsRequest(PageRequest):
    reference: Label = ""
    include_refused: bool = False
