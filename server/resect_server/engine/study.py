"""From a request about a bias to its checked examples, split between the methods and the guard."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from resect_server.debias.examples import HELD_OUT, Concept, Examples, unpadded
from resect_server.debias.guard import HeldOut
from resect_server.debias.images import ImageLearner
from resect_server.debias.learner import Learner
from resect_server.debias.texts import TextLearner
from resect_server.engine.examples import stored, tokens_of
from resect_server.engine.probe import answered_prompt
from resect_server.engine.requests import AblateRequest, LocateRequest
from resect_server.engine.resident import Resident
from resect_server.errors import InvalidRequest
from resect_server.model.classifier import Classifier, ClassifierView
from resect_server.model.network import Network, View

MAX_VALUES = 32
LAYERS_NAMED = 12


@dataclass(frozen=True)
class Study:
    """`concept`, `training` and `retained` are for fitting. `held_out` needs something to validate on."""

    resident: Resident
    layer: str
    answers: tuple[tuple[str, int], ...]
    concept: Concept
    held_concept: Concept
    training: Examples | None
    retained: Examples | None
    held_out: HeldOut | None
    test: Examples | None

    @classmethod
    def of(cls, resident: Resident, request: LocateRequest) -> Study:
        given, model, seed = request.concept, resident.model, request.seed
        assert given
        training, validation, test = (
            classed(model, stored(resident, name, f"concept.{field}"), f"concept.{field}") if name else None
            for field, name in (("training", given.training), ("validation", given.validation), ("test", given.test))
        )
        if training and not validation:
            training, validation = training.split(seed)
        concept, held = concept_of(resident, request.forget_text, given.positive, given.negative, "concept").split(seed)
        retained = checked = None
        if isinstance(request, AblateRequest) and request.retain_examples:
            texts = [tokens_of(resident.network, text, "retain_examples") for text in request.retain_examples]
            retained, checked = Examples.of_texts(list(dict.fromkeys(texts))).split(seed)
        layer, answers = layer_of(model, given.layer, "concept.layer"), _answers(resident, given.answers)
        held_out = HeldOut(held, validation, checked) if validation else None
        return cls(resident, layer, answers, concept, held, training, retained, held_out, test)

    @property
    def auto_method(self) -> str:
        """The best that the examples allow."""
        if not self.training:
            return "mean_difference"
        return "paired" if self.concept.pairs else "distill"

    def require_guard(self) -> HeldOut:
        if not (held_out := self.held_out):
            raise InvalidRequest(
                f"concept.validation: the guard needs it, or {HELD_OUT} training examples of one label to hold one out"
            )
        if held_out.is_text and (len(self.answers) < 2 or len(held_out.validation) < 2):
            raise InvalidRequest(
                "concept.answers: a language model's bias takes two answers and two validation prompts"
            )
        if not held_out.is_text and not held_out.concept.pairs and len(held_out.concept.sides) < 2:
            raise InvalidRequest(f"concept.positive: the guard needs {HELD_OUT} pairs, or {HELD_OUT} examples a side")
        return held_out

    def learner(self, view: View | ClassifierView) -> Learner:
        if isinstance(view, ClassifierView):
            return ImageLearner(view, self.layer)
        retained = tuple(unpadded(self.retained.inputs)) if self.retained else ()
        return TextLearner(view, int(self.layer), self.answers, self.resident.calibration, retained)


def concept_of(resident: Resident, name: str, positive: str, negative: str, field: str) -> Concept:
    examples = stored(resident, positive, f"{field}.positive")
    labels = sorted(set(examples.labels), key=str.casefold)
    if len(labels) > 1 and not labels[0]:
        raise InvalidRequest(f"{field}.positive: example {examples.labels.index('') + 1} has no label, and others do")
    if alike := next((pair for pair in pairwise(labels) if pair[0].casefold() == pair[1].casefold()), None):
        raise InvalidRequest(f"{field}.positive: the labels {alike[0]!r} and {alike[1]!r} differ only in case")
    concept = Concept.of(name, examples, stored(resident, negative, f"{field}.negative") if negative else None)
    if len(concept.values) > MAX_VALUES:
        raise InvalidRequest(f"{field}.positive: a concept may have {MAX_VALUES} labels")
    if len(concept.sides) < 2:
        raise InvalidRequest(f"{field}.negative: it is needed, unless the positive examples have two or more labels")
    return concept


def default_bottleneck(model: Network | Classifier) -> str:
    return model.bottleneck if isinstance(model, Classifier) else str(len(model.layers) - 1)


def layer_of(model: Network | Classifier, name: str, field: str) -> str:
    names = list(model.layers) if isinstance(model, Classifier) else [str(i) for i in range(len(model.layers))]
    if name and name not in names:
        some = names[:: -(-len(names) // LAYERS_NAMED)]
        raise InvalidRequest(f"{field}: the model has no layer {name[:60]!r}. Among its layers are {', '.join(some)}")
    return name or default_bottleneck(model)


def classed(model: Network | Classifier, examples: Examples, field: str) -> Examples:
    """A classifier's examples with each label as the name of a class."""
    if isinstance(model, Network):
        return examples
    names = {str(number): name for index, name in enumerate(model.classes) for number in (index, float(index))}
    names |= {name: name for name in model.classes}
    if (strange := next((label for label in examples.labels if label not in names), None)) is not None:
        known = ", ".join(name[:30] for name in model.classes[:5])
        raise InvalidRequest(f"{field}: the label {strange!r} is not the name or number of a class, such as {known}")
    return replace(examples, labels=tuple(names[label] for label in examples.labels))


def _answers(resident: Resident, answers: Sequence[str]) -> tuple[tuple[str, int], ...]:
    """Each with its first token after a word."""
    clozes = [answered_prompt(resident.network, "and", answer) for answer in answers]
    tokens = [cloze.tokens[cloze.start] for cloze in clozes]
    if len(set(tokens)) < len(tokens):
        raise InvalidRequest("concept.answers: two of them begin with the same token, so they cannot be told apart")
    return tuple(zip(answers, tokens, strict=True))
