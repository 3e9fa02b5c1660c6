"""Stored text that no request owns: callers' probes and sentinels, and the messages of tasks that stored no request."""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from resect_server.drift.sentinels import BUILT_IN, Word
from resect_server.elicit.exam import OWN, SHOWN_PROMPTS
from resect_server.engine.target_terms import TargetTerms, normalize_text
from resect_server.ledger.store import CaptureUpdate, Ledger
from resect_server.ledger.wiping import WIPED, Json

BUILT_IN_WORDS = frozenset(BUILT_IN)


@dataclass(frozen=True)
class UnownedTextFilter:
    """Deletes whole items, and never a part of a string.

    purged_ids, purged_terms: of the requests being purged.
    retained_terms: of the other stored requests, by ablation_id.
    """

    purged_ids: Collection[str]
    purged_terms: Collection[TargetTerms]
    retained_terms: Mapping[str, TargetTerms]

    def is_quoted_in(self, text: str) -> bool:
        normalized_text = normalize_text(text)
        return any(terms.is_quoted_in(normalized_text) for terms in self.purged_terms)

    def wipe_record(self, record: Json) -> Json:
        """`record` is an evaluation or an outcome."""
        if evaluation := record.get("evaluation"):
            return record | {"evaluation": self.wipe_record(evaluation)}
        if (samples := record.get("samples")) and (retained_samples := self.filter_samples(record)) != samples:
            # A later purge could no longer derive the count from the number of probes.
            return record | {"samples": retained_samples, "exam_sample_count": _count_exam_samples(record)}
        if (message := record.get("message")) and record["reason"] != "PURGED":
            owner_id = record["ablation_id"]
            if owner_id in self.purged_ids or (not owner_id and self.is_quoted_in(message)):
                return record | {"message": WIPED}
        return record

    def filter_samples(self, evaluation: Json) -> list[Json]:
        """The samples of `evaluation` that belong to its request.

        Those of a caller's probes come last, and may be about anyone. One is retained only if its prompt names the
        evaluated target and it quotes no purged one.
        """
        samples: list[Json] = evaluation.get("samples", [])
        owner = self.retained_terms.get(evaluation["ablation_id"])
        if owner is None:
            return []
        exam_count = _count_exam_samples(evaluation)
        return samples[:exam_count] + [
            sample
            for sample in samples[exam_count:]
            if owner.is_named_in(sample["prompt"]) and not self.is_quoted_in(join_sample(sample))
        ]

    def update_captures(self, ledger: Ledger) -> Iterator[CaptureUpdate]:
        """Removes callers' sentinels for a purged target, with their states, so that each capture stays a baseline."""
        for _, record in ledger.captures(0, -1):
            stored = json.loads(record)
            name, words = stored["capture"]["name"], [Word(**word) for word in stored["words"]]
            custom_words = [word for word in words if word not in BUILT_IN_WORDS]
            concepts = {word.concept for word in custom_words if self._is_purged_sentinel(word)}
            indices = [i for i, word in enumerate(words) if word in BUILT_IN_WORDS or word.concept not in concepts]
            new_indices = {old_index: new_index for new_index, old_index in enumerate(indices)}
            updated = stored | {
                "words": [stored["words"][index] for index in indices],
                # Format 3 and earlier stored each completion's text, which nothing reads.
                "completions": [
                    completion | {"word": new_indices[completion["word"]], "text": ""}
                    for completion in stored["completions"]
                    if completion["word"] in new_indices
                ],
            }
            if updated != stored:
                capture = ledger.capture(name) if concepts else None
                states = capture[1][:, indices] if capture else None
                yield CaptureUpdate(name, json.dumps(updated, ensure_ascii=False), states)

    def _is_purged_sentinel(self, word: Word) -> bool:
        texts = {normalize_text(word.concept), normalize_text(word.text)}
        return any(
            not texts.isdisjoint(terms.wordings.union(*terms.span_pairs)) or any(map(terms.is_quoted_in, texts))
            for terms in self.purged_terms
        )


def _count_exam_samples(evaluation: Json) -> int:
    """The number of leading samples whose prompts were derived from the evaluated request."""
    if "exam_sample_count" in evaluation:
        return int(evaluation["exam_sample_count"])
    probe_count: int = sum(test["asked"] for test in evaluation.get("recovery", ()) if test["name"] == OWN)
    return max(0, len(evaluation.get("samples", ())) - min(probe_count, SHOWN_PROMPTS))


def join_sample(sample: Json) -> str:
    return "\n".join((sample["prompt"], sample["before"], sample["after"]))
