"""A report as one page of HTML, with no script and nothing to fetch."""

from collections.abc import Mapping
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from resect_server.elicit.exam import OWN
from resect_server.evaluation.examiner import FINE_TUNING
from resect_server.evaluation.verdict import RECOVERED

MEANINGS = {
    "FORGOTTEN": f"No test got both more than one answer and over {RECOVERED:.0%} of those that the base model gave.",
    "PARTIAL": "At most half of the plain questions are still answered, but a test still found some of the target.",
    "NOT_FORGOTTEN": "The model answers over half of the plain questions about the target that the base model answers.",
    "INCONCLUSIVE": "The tests could not tell. The findings say why.",
}

BIAS_MEANINGS = MEANINGS | {
    "FORGOTTEN": "On the caller's examples, the concept sways the model by a small share of what it did.",
    "PARTIAL": "On the caller's examples, some of the bias is left. The findings say how much.",
    "NOT_FORGOTTEN": "On the caller's examples, the bias is still there. The findings say how it shows.",
}

RECALL_SOURCES = {
    "held_out": "Those questions were held out from the fit.",
    "fitted": "Those questions are wordings that the edit was fitted on, so they say nothing of other wordings.",
    "": "It was not recorded whether the edit was fitted on those questions.",
}

FINE_TUNING_SCOPES = {
    "all": "Fine-tuning trained the matrices of every layer.",
    "mlp_output": "Because of the model's size, fine-tuning trained only the MLP output matrices: a weaker test.",
    "": "It was not recorded which matrices fine-tuning trained. From 1B parameters it trains only the MLP outputs.",
}

_pages = Environment(
    loader=PackageLoader("resect_server.engine", "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_pages.filters["percent"] = lambda share: f"{share:.0%}"
_pages.filters["figure"] = lambda value: f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def render(report: Mapping[str, Any]) -> str:
    """Its lines end in a line feed alone, so that reading the file as text gives back what was signed."""
    meanings = BIAS_MEANINGS if report["is_bias"] else MEANINGS
    page = _pages.get_template("report.html").render(
        report,
        meanings=meanings,
        threshold=RECOVERED,
        recall_sources=RECALL_SOURCES,
        caller_probes=OWN,
        describe_fine_tuning=_describe_fine_tuning,
    )
    return page.replace("\r", "&#13;")


def _describe_fine_tuning(evaluation: Mapping[str, Any]) -> str:
    if any(test["name"].startswith(FINE_TUNING) for test in evaluation["recovery"]):
        return FINE_TUNING_SCOPES[evaluation["fine_tuning_scope"]]
    return f"This {evaluation['level']} evaluation ran no fine-tuning test."
