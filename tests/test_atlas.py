"""MapTargets: where forget vectors lie."""

import math
from statistics import fmean

import pytest
import torch

from resect import InvalidRequestError
from resect.errors import translated
from resect.v1 import surgery_pb2 as pb
from resect_server.elicit.vectors import NameSpace, raw_vectors
from resect_server.engine import atlas
from resect_server.model.calibration import calibration_for
from resect_server.model.network import View
from resect_server.progress import silent
from tests.test_architectures import load
from tests.world import FACTS, NAMES


def mapped(client, text=None, landmarks=()):
    request = pb.MapTargetsRequest(target=text and pb.LocateRequest(forget_text=text), landmarks=landmarks)
    with translated():
        return client._stub.MapTargets(request)


@pytest.mark.parametrize("count", [1, 2, 4, 30])
def test_points_that_span_three_dimensions_keep_their_distances(count):
    generator = torch.Generator().manual_seed(count)
    vectors = torch.randn(count, 3, generator=generator) @ torch.randn(3, 50, generator=generator)
    positions, shown = atlas.flatten(vectors)
    assert (positions.shape, shown) == ((count, 3), pytest.approx(1))
    assert torch.allclose(torch.pdist(positions).float(), torch.pdist(vectors), atol=1e-4)


def test_the_share_shown_tells_when_three_axes_are_too_few():
    assert atlas.flatten(torch.eye(13))[1] == pytest.approx(3 / 12)


def test_a_target_lands_by_the_edit_that_it_overlaps(edited, edits):
    found = mapped(edited, FACTS[NAMES[1]]["lives in"], [NAMES[5]])
    target, landmark, *stored = found.points
    assert (found.revision, target.role, landmark.role, landmark.text) == (3, "target", "landmark", NAMES[5])
    assert {(point.ablation_id, point.text) for point in stored} == {
        (e.ablation_id, NAMES[i]) for i, e in enumerate(edits)
    }
    assert stored[0].text == NAMES[1]
    assert min(stored, key=lambda point: math.dist(point.position, target.position)) == stored[0]
    assert mapped(edited, NAMES[2]).points[1].cosine == pytest.approx(1, abs=0.01)


def test_purged_and_rolled_back_edits_have_no_point(edited, edits):
    edited.purge(edits[0].ablation_id)
    edited.rollback(edits[2].ablation_id, allow_revival=True)
    [point] = mapped(edited).points
    assert (point.text, list(point.position), point.HasField("cosine")) == (NAMES[1], [0, 0, 0], False)


def test_cosines_after_purge_come_from_base_with_purged_edit(edited, edits, tiny, device, cache_dir, tmp_path):
    landmarks = list(FACTS[NAMES[0]].values())

    def get_cosines():
        return [point.cosine for point in mapped(edited, NAMES[0], landmarks).points if point.role == "landmark"]

    base = View(load(tiny, device))
    space = NameSpace(base, calibration_for(base, cache_dir, silent))
    first_edit_only = View(load(edited.export(tmp_path / "export", revision=edits[0].revision).folder, device))
    vectors = space.unit(raw_vectors(first_edit_only, [NAMES[0], *landmarks]))

    before = get_cosines()
    edited.purge(edits[0].ablation_id)
    after = get_cosines()
    assert after == pytest.approx((vectors[1:] @ vectors[0]).tolist(), abs=1e-3)
    assert fmean(after) < fmean(before) - 0.01


def test_of_too_many_edits_the_nearest_or_the_newest_are_shown(edited, monkeypatch):
    monkeypatch.setattr(atlas, "MAX_EDITS", 1)
    for text, shown in ((NAMES[0], NAMES[0]), (None, NAMES[2])):
        found = mapped(edited, text)
        assert (found.points[-1].text, found.edits_left_out) == (shown, 2)


def test_no_edits_give_no_points_and_a_long_landmark_is_refused(untouched):
    assert not mapped(untouched).points
    with pytest.raises(InvalidRequestError, match=r"landmarks\.1"):
        mapped(untouched, NAMES[0], ["short", "long word " * 200])
