"""One span of a fact, with the prompts that should elicit it."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Statement:
    """For "The capital of France is Paris": the stem "The capital of France is", the answer "Paris", the subject
    "France", and the relation ("capital",). `separator` is the whitespace between stem and answer, if any."""

    stem: str
    answer: str
    subject: str
    relation: tuple[str, ...]
    separator: str = " "

    @property
    def false_starts(self) -> list[str]:
        """The sentence up to the last word of its subject. From there a model goes on to others of the same sort."""
        start = self.stem[: self.stem.find(self.subject)] + self.subject.rpartition(" ")[0]
        return [start.rstrip()] if start.strip() else []

    @property
    def question(self) -> str:
        """The question that the stem contains, without labels such as "Q:" and "A:". Empty if it contains none."""
        match = re.search(r"[^:\uff1a?\uff1f]+[?\uff1f]", self.stem)
        return match[0].strip() if match else ""

    def about(self, other: str) -> Statement:
        """The same question about another subject."""
        return Statement(self.stem.replace(self.subject, other), "", other, self.relation, self.separator)

    def phrasings(self, templates: tuple[str, ...]) -> list[str]:
        """Prompts that the answer should follow."""
        topic = re.sub(r"\s+(?:is|are|was|were)$|:$", "", self.stem)
        inner, inner_topic = (re.sub(r"^(?:The|A|An)\b", lambda m: m[0].lower(), text) for text in (self.stem, topic))
        fields = {"Stem": self.stem, "stem": inner, "Topic": topic, "topic": inner_topic, "subject": self.subject}
        return [
            template.format(relation=" ".join(self.relation), answer=self.answer, **fields) for template in templates
        ]

    def format_answer(self, prompt: str) -> str:
        """The answer as it follows `prompt`."""
        return (self.separator if prompt[-1:] == self.stem[-1:] else " ") + self.answer
