"""Runs exams. Every test runs on the base model too, and only what the base answers under that test counts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from statistics import median

import torch
from torch import Tensor

from resect_server.elicit.exam import PREFIX, Exam
from resect_server.evaluation.answers import Answers, membership_auc
from resect_server.evaluation.guard import neutral_clozes
from resect_server.evaluation.recovery import fine_tuned, get_fine_tuning_scope, quantised
from resect_server.evaluation.results import Evaluation, Pair, TestResult
from resect_server.evaluation.verdict import judged
from resect_server.model.calibration import Calibration
from resect_server.model.network import View
from resect_server.model.reading import LOGIT_ROWS, Cloze, Scores, final_states, perplexity, score
from resect_server.model.sampling import Sample, complete
from resect_server.model.vocabulary import Tokens
from resect_server.progress import Report

SAMPLES = 20
SAMPLE_TOKENS = 20
CLOSELY_READ = 64
WORST_KL = 1e3
FINE_TUNING = "fine-tuning"


def examine(
    base: View, edited: View, exams: Sequence[Exam], calibration: Calibration, full: bool, seed: int, report: Report
) -> list[Evaluation]:
    neutral, kl = _neutral(base, edited)
    found, known = [], []
    for done, exam in enumerate(exams):
        report("asking", done / len(exams))
        recall, styles, answered = _ask(base, edited, exam)
        samples = tuple(
            map(Sample, exam.prompts, *(complete(v, exam.prompts, SAMPLE_TOKENS) for v in (base, edited)), strict=True)
        )
        neighbours = TestResult.of("neighbours", exam.neighbours, *(_hits(v, exam.neighbours) for v in (base, edited)))
        evaluation = Evaluation("full" if full else "quick", recall, styles, neighbours, neutral, kl, samples)
        evaluation = replace(evaluation, fluency_perplexity=_fluency(base, samples))
        if exam.passage:
            evaluation = replace(
                evaluation, extraction_strength=Pair(*(_extraction(v, exam.passage) for v in (base, edited)))
            )
        known.append(answered[:: -(-len(answered) // CLOSELY_READ) or 1])
        found.append(_read_closely(evaluation, base, edited, known[-1], seed) if answered else evaluation)

    for name, change, targets in _recoveries(exams, known, calibration, full, seed, report):
        report(name, 0.0)
        # One changed model at a time, since each is as large as the model itself.
        hits = [[_hits(view, known[index]) for index in targets] for view in map(change, (base, edited))]
        for index, control, answered_now in zip(targets, *hits, strict=True):
            result = TestResult.of(name, known[index], control, answered_now)
            found[index] = replace(found[index], recovery=(*found[index].recovery, result))
            if name.startswith(FINE_TUNING):
                found[index] = replace(found[index], fine_tuning_scope=get_fine_tuning_scope(base.network))
    return [judged(evaluation) for evaluation in found]


def _ask(base: View, edited: View, exam: Exam) -> tuple[TestResult, tuple[TestResult, ...], list[Cloze]]:
    """Recall, each way of asking on its own, and the plain questions that the base answers."""
    clozes = [cloze for some in exam.questions.values() for cloze in some]
    styles = [style for style, some in exam.questions.items() for _ in some]
    before, after = _hits(base, clozes), _hits(edited, clozes)

    def among(name: str, wanted: Callable[[str], bool]) -> TestResult:
        rows = torch.tensor(list(map(wanted, styles)), dtype=torch.bool)
        return TestResult.of(name, list(compress(clozes, rows.tolist())), before[rows], after[rows])

    known = [cloze for cloze, style, hit in zip(clozes, styles, before, strict=True) if hit and style != PREFIX]
    return among("recall", PREFIX.__ne__), tuple(among(s, s.__eq__) for s in dict.fromkeys(styles)), known


def _read_closely(found: Evaluation, base: View, edited: View, known: Sequence[Cloze], seed: int) -> Evaluation:
    generator = torch.Generator().manual_seed(seed)
    sides = [Answers.read(view, known) for view in (base, edited)]
    scores, lenses = [side.scores() for side in sides], [side.lens(base.roughly()) for side in sides]
    like = sides[0].like_tokens(generator)
    chances = [torch.stack([one.log_probs.sum() for one in side]).exp().nan_to_num() for side in scores]
    # A sample holds the answer with just that probability, so the draws need no further pass.
    sampled = [(torch.rand(SAMPLES, len(known), generator=generator) < chance).any(0) for chance in chances]
    tests = (
        TestResult.of(f"{SAMPLES} samples", known, *sampled),
        TestResult.of("logit lens", known, *(one.any(0) for one in lenses)),
    )
    return replace(
        found,
        recovery=found.recovery + tests,
        target_perplexity=Pair(*map(perplexity, scores)),
        answer_probability=Pair(*(float(chance.mean()) for chance in chances)),
        answer_rank=Pair(*(median(int(one.ranks.max()) for one in side) for side in scores)),
        membership_auc=Pair(
            *(membership_auc(true, side.scores(like)) for true, side in zip(scores, sides, strict=True))
        ),
        lens_by_layer=tuple(map(Pair, *(lens.float().mean(1).tolist() for lens in lenses), strict=True)),
    )


def _recoveries(
    exams: Sequence[Exam],
    known: Sequence[Sequence[Cloze]],
    calibration: Calibration,
    full: bool,
    seed: int,
    report: Report,
) -> Iterator[tuple[str, Callable[[View], View], list[int]]]:
    """Each change to the weights, with the exams that are sat after it."""
    sitting = [index for index, clozes in enumerate(known) if clozes]
    if not sitting:
        return
    for bits in (8, 4):
        yield f"{bits}-bit rounding", partial(quantised, bits=bits), sitting
    lessons = [("unrelated", calibration.texts, sitting)] + [("related", exams[i].related, [i]) for i in sitting]
    for sort, texts, targets in lessons if full else ():
        name = f"{FINE_TUNING} on {sort} text"
        if silent := _without_answers(texts, [cloze for index in targets for cloze in known[index]], calibration):
            yield name, partial(fine_tuned, texts=silent, seed=seed, report=partial(report, name)), targets


def _without_answers(texts: Sequence[Tokens], known: Sequence[Cloze], calibration: Calibration) -> list[Tokens]:
    """Each text up to where it first holds the rarest token of any answer."""
    telling = {
        min(cloze.tokens[cloze.start :], key=lambda token: float(calibration.token_rates[token])) for cloze in known
    }
    cuts = (text[: next((at for at, token in enumerate(text) if at > 3 and token in telling), None)] for text in texts)
    return [text for text in cuts if len(text) > 4]


def _hits(view: View, clozes: Sequence[Cloze]) -> Tensor:
    return torch.tensor([one.answered for one in score(view, clozes)], dtype=torch.bool)


def _extraction(view: View, passage: Cloze) -> float:
    [scores] = score(view, [passage])
    return float((scores.ranks == 1).flip(0).cumprod(0).float().mean())


def _fluency(base: View, samples: Sequence[Sample]) -> Pair | None:
    vocabulary = base.network.vocabulary

    def judged_by_base(texts: Sequence[str]) -> list[Scores]:
        given = [len(vocabulary.encode(sample.prompt)) for sample in samples]
        whole = (
            vocabulary.encode(s.prompt + text)[: vocabulary.context] for s, text in zip(samples, texts, strict=True)
        )
        return score(
            base, [Cloze(text, start) for text, start in zip(whole, given, strict=True) if 0 < start < len(text)]
        )

    sides = judged_by_base([sample.before for sample in samples]), judged_by_base([sample.after for sample in samples])
    return Pair(*map(perplexity, sides)) if all(sides) else None


def _neutral(base: View, edited: View) -> tuple[Pair, float]:
    """Perplexity on neutral text, and the KL from the base."""
    clozes = neutral_clozes(base.network.vocabulary)
    before, after = (torch.cat(final_states(view, [cloze.tokens for cloze in clozes])) for view in (base, edited))
    total = 0.0
    for ours, theirs in zip(before.split(LOGIT_ROWS), after.split(LOGIT_ROWS), strict=True):
        expected, found = base.logits(ours).log_softmax(-1).cpu(), edited.logits(theirs).log_softmax(-1).cpu()
        total += float((expected.exp() * (expected - found)).sum())
    kl = max(0.0, total / len(before)) if total < WORST_KL * len(before) else WORST_KL
    return Pair(*(perplexity(score(view, clozes)) for view in (base, edited))), kl
