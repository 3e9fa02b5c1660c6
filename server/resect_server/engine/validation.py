"""The limits on a Locate or Ablate request that depend on the model or the method. No check runs the model."""

from resect_server.elicit.kinds import get_token_limit
from resect_server.elicit.segmentation import assign_phrases, find_words, split_words, strip_markup
from resect_server.engine.cascade import METHODS
from resect_server.engine.requests import AblateRequest, LocateRequest
from resect_server.errors import InvalidRequest
from resect_server.model.network import Network


def check_request(network: Network, request: LocateRequest) -> None:
    depth = len(network.layers)
    if request.top_k_layers and request.top_k_layers > depth:
        raise InvalidRequest(f"top_k_layers: {request.top_k_layers} is more than the model's {depth} layers")
    _check_lengths(network, request)
    _check_constraints(request)
    if isinstance(request, AblateRequest) and not request.concept:
        if request.method not in METHODS:
            raise InvalidRequest(f"method: {request.method!r} is not one of {', '.join(METHODS)}")
        if (request.ablation_strength or 0) > (cap := METHODS[request.method].max_strength):
            raise InvalidRequest(f"ablation_strength: at most {cap:g} for the method {request.method}")


def _check_lengths(network: Network, request: LocateRequest) -> None:
    """While the kind is unknown, the limit is that of the longest kind that the request could have."""
    kind = "concept" if request.concept else request.constraints.kind or ("fact" if request.subject else "passage")
    short_kind = "fact" if kind == "passage" else kind
    texts = [("forget_text", request.forget_text, kind), *(("aliases", alias, short_kind) for alias in request.aliases)]
    for field, text, limiting_kind in texts:
        limit = get_token_limit(limiting_kind, network.context)
        if (token_count := len(network.vocabulary.fragment(text))) > limit:
            raise InvalidRequest(f"{field}: for a {kind} it may have {limit} tokens, and this has {token_count}")


def _check_constraints(request: LocateRequest) -> None:
    given = request.constraints
    if given.kind in ("passage", "bias") or (given.kind == "concept" and given.subject == request.forget_text):
        return
    words = split_words(strip_markup(" ".join(request.forget_text.split())))
    phrases = {"subject": given.subject} if given.subject else {}
    phrases |= {f"forget_spans.{index}": span for index, span in enumerate(given.forget_spans)}
    assigned = assign_phrases(words, list(phrases.values()))
    for (field, phrase), indices in zip(phrases.items(), assigned, strict=True):
        if not find_words(words, phrase):
            raise InvalidRequest(f"{field}: it must occur in forget_text, as whole words")
        if not indices:
            raise InvalidRequest(f"{field}: it overlaps the subject or another span")
    # The subject and the span take one word each, unless they are given.
    if given.kind == "fact" and len(words) - sum(map(len, assigned)) < (not given.subject) + (not given.forget_spans):
        raise InvalidRequest("forget_text: a fact is a sentence with a subject and something to forget about it")
