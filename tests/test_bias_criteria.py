"""Which sets a bias is judged on, and the limits of its rechecks."""

import pytest
import torch

from resect_server.debias.criteria import (
    COMPOSITE_SET,
    HELD_OUT_SET,
    TEST_SET,
    BiasSets,
    Measurement,
    describe_failures,
)
from resect_server.debias.examples import Concept, Examples
from resect_server.debias.figures import BiasFigures, Debiasing
from resect_server.debias.guard import HeldOut
from resect_server.debias.learner import Reading


class PixelClassifier:
    """Predicts the class that an image's only pixel holds."""

    classes = ("0", "1")

    def read(self, inputs):
        scores = 10 * torch.nn.functional.one_hot(inputs.flatten().long(), 2).float()
        return Reading(scores[:, None], scores)


def build_examples(*blocks):
    """Each block is a count of examples, a count of errors among them, a label and a group."""
    rows = [(label ^ (i < errors), str(label), group) for count, errors, label, group in blocks for i in range(count)]
    pixels, labels, groups = zip(*rows, strict=True)
    return Examples(torch.tensor(pixels, dtype=torch.uint8).view(-1, 1, 1, 1), labels, groups, ("",) * len(rows))


def build_sets(test=None):
    validation = build_examples((50, 0, 0, ""), (50, 0, 1, ""))
    return BiasSets(HeldOut(Concept(validation), validation), test)


@pytest.mark.parametrize(
    ("blocks", "expected_bias"),
    [
        pytest.param([(30, 30, 0, ""), (30, 30, 1, "")], 1.0, id="reversed"),
        pytest.param([(40, 10, 0, ""), (40, 10, 1, "")], 0.25, id="partly reversed, no groups"),
        pytest.param([(980, 0, 0, "aligned"), (20, 20, 0, "conflicting")], 1.0, id="minority group"),
        pytest.param([(30, 0, 0, ""), (30, 0, 1, "")], None, id="no errors"),
        pytest.param([(900, 0, 0, ""), (100, 30, 1, "")], None, id="one difficult class"),
        pytest.param([(4, 1, 0, "")], None, id="one error in a small set"),
        pytest.param([(99, 0, 0, "large"), (1, 1, 0, "small")], None, id="one error in a small group"),
    ],
)
def test_a_test_set_is_judged_if_its_accuracy_gap_is_significant(blocks, expected_bias):
    sets = build_sets(build_examples(*blocks))
    criteria = sets.select_criteria(sets.measure_bias(PixelClassifier()))
    assert {criterion.set_name: criterion.original for criterion in criteria}.get(TEST_SET) == expected_bias


@pytest.mark.parametrize(
    ("bias_after_edit", "current_bias", "is_revived"),
    [(0.0, 0.15, False), (0.0, 0.45, True), (0.3, 0.35, False), (0.3, 0.45, True), (0.48, 0.55, True)],
)
def test_a_recheck_compares_with_the_edits_own_result(bias_after_edit, current_bias, is_revived):
    record = Debiasing("", "", BiasFigures(1.0, composite_bias=1.0), BiasFigures(0.0, composite_bias=bias_after_edit))
    criteria = build_sets().select_recheck_criteria(record, None)
    assert [criterion.set_name for criterion in criteria] == [HELD_OUT_SET, COMPOSITE_SET]
    current = Measurement(BiasFigures(0.0, composite_bias=current_bias), None)
    assert any(describe_failures(criteria, current)) == is_revived
