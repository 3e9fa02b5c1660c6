"""Drift, its captures and checkpoints, and the studies of topology."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from resect import InputFileError, InvalidRequestError, NotFoundError, RefusalError, ResectError
from resect_server.drift import calibration
from resect_server.drift.compare import Snapshot, Thresholds, compare
from resect_server.drift.completions import Completion, advances, valley
from resect_server.drift.readings import Reading
from resect_server.drift.sentinels import BUILT_IN
from resect_server.drift.topology import zones_of
from tests.checks import altered, cli
from tests.world import NAMES

OWN = [{"concept": "ours", "language": "en", "word": NAMES[0]}]


@pytest.fixture(scope="module")
def root(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32).save_pretrained(
        root / "same", max_shard_size="500KB"
    )
    altered(tiny, root / "ruined", lambda weights: weights["model.layers.1.mlp.down_proj.weight"].mul_(-20))
    return root


@pytest.fixture(scope="module")
def monitor(serve, root, tmp_path_factory):
    cache = tmp_path_factory.mktemp("no-calibration")
    with serve(tmp_path_factory.mktemp("state"), checkpoint_root=root, monitor_only=True, cache_dir=cache) as client:
        yield client
    assert [path.name for path in cache.iterdir() if not path.name.startswith("drift-")] == []


def test_unchanged_weights_give_zero_drift_as_served_sharded_or_uploaded(monitor, root):
    for checkpoint in ("", "same", str(root / "same"), monitor.upload(root / "same")):
        found = monitor.drift(checkpoint=checkpoint)
        assert (found.alerts, found.should_stop, found.first_moved_layers) == ([], False, [])
        assert not any(one.movement.ListFields() for one in (*found.sentinels, *found.layers))
        assert (len(found.sentinels), len(found.layers)) == (12, 4)


def test_a_ruined_layer_is_named_and_stops_the_cli_unless_thresholds_allow_it(monitor, tmp_path):
    before = monitor.probe("The city of")
    found = monitor.drift(checkpoint="ruined")
    assert (found.should_stop, found.alerts[0].critical, found.first_moved_layers[0]) == (True, True, 1)
    assert {"angle", "norm"} <= {alert.metric for alert in found.alerts}
    assert monitor.probe("The city of") == before
    stopped = cli(monitor, "drift", "--checkpoint", "ruined", "--plot", tmp_path / "drift.svg")
    assert (stopped.exit_code, "critical" in stopped.stdout, (tmp_path / "drift.svg").exists()) == (1, True, True)
    lax = [f"--threshold={name}=200" for name in ("angle", "angle_critical", "convergence_critical")]
    assert cli(monitor, "drift", "--checkpoint", "ruined", *lax).exit_code == 0


def test_requested_thresholds_override_the_defaults_and_the_response_lists_all(monitor):
    defaults = monitor.drift().thresholds
    assert len(defaults.ListFields()) == 6
    applied = monitor.drift(thresholds={"angle": 70, "norm_pct": 3}).thresholds
    assert (applied.angle, applied.angle_critical, applied.norm_pct, applied.depth) == (70, 70, 3, defaults.depth)
    assert "angle_critical=12" in cli(monitor, "drift", "--threshold=angle_critical=12").stdout


def test_a_fragile_model_gets_lower_thresholds_which_flag_its_damage(serve, monitor, tiny, tmp_path, monkeypatch):
    """Larger logits leave the sentinels unchanged, and make the predictions more sensitive to their rotation."""
    fragile = altered(tiny, tmp_path / "fragile", lambda weights: weights["model.norm.weight"].mul_(8))
    (root := tmp_path / "root").mkdir()
    altered(fragile, root / "damaged", lambda weights: weights["model.layers.1.mlp.down_proj.weight"].mul_(0.5))
    options = {"monitor_only": True, "checkpoint_root": root, "cache_dir": tmp_path / "cache"}
    with serve(tmp_path / "state", fragile, **options) as client:
        assert not client.drift(checkpoint="damaged", thresholds={"angle": 20, "angle_critical": 30}).alerts
        assert list(options["cache_dir"].glob("drift-*")) == []
        response = client.drift(checkpoint="damaged")
    assert response.thresholds.angle < 0.75 * monitor.drift().thresholds.angle
    assert "angle" in {alert.metric for alert in response.alerts}

    monkeypatch.delattr(calibration, "measure_reference_angle")
    with serve(tmp_path / "state", fragile, **options) as client:
        assert client.drift().thresholds == response.thresholds
    [cache_file] = options["cache_dir"].glob("drift-*.safetensors")
    cache_file.write_bytes(b"truncated")
    with serve(tmp_path / "state", fragile, **options) as client, pytest.raises(ResectError, match=cache_file.name):
        client.drift()


@pytest.mark.parametrize(
    ("reference_angle", "expected"), [(12.0, (12, 21)), (0.0, (2, 3.5)), (50.0, (20, 30)), (float("nan"), (20, 30))]
)
def test_calibrated_angles_are_bounded(reference_angle, expected):
    thresholds = calibration.derive_thresholds(reference_angle)
    assert (thresholds.angle, thresholds.angle_critical) == expected


def test_a_daemon_that_only_monitors_refuses_to_edit(monitor, tmp_path):
    for call in (
        monitor.ablate,
        monitor.locate,
        monitor.rollback,
        monitor.evaluate,
        lambda x: monitor.begin_batch([x]),
    ):
        with pytest.raises(RefusalError, match="--monitor-only"):
            call(NAMES[0])


def test_a_capture_is_a_baseline_after_a_restart(serve, root, tmp_path):
    with serve(tmp_path, checkpoint_root=root) as client:
        ruin = client.drift(checkpoint="ruined", capture="step 1", sentinels=OWN)
    with serve(tmp_path, checkpoint_root=root) as client:
        [capture] = client.captures()
        assert (capture.name, capture.overall, capture.should_stop) == ("step 1", ruin.overall, True)
        assert "step 1" in cli(client, "captures").stdout
        same = client.drift(checkpoint="ruined", baseline="step 1")
        assert (same.overall.angle, same.sentinels[-1].concept) == (0, "ours")
        assert client.drift(baseline="step 1").overall.angle > 20
        with pytest.raises(InvalidRequestError, match="one of that name already"):
            client.drift(capture="step 1")
        with pytest.raises(NotFoundError, match="no capture has the name"):
            client.drift(baseline="step 2")


def test_a_sentinel_that_an_edit_removed_raises_no_alert(edited, tmp_path):
    (file := tmp_path / "own.csv").write_text(f"Concept;Language;Word\nours;EN;{NAMES[0]}\n")
    assert json.loads(cli(edited, "--json", "drift", "--sentinels", file).stdout)["sentinels"][-1]["removed"]
    found = edited.drift(sentinels=OWN, thresholds={"angle": 0.01})
    assert (found.sentinels[-1].removed, found.sentinels[-1].movement.angle > 0.01) == (True, True)
    assert {alert.concept for alert in found.alerts} == {one.concept for one in found.sentinels[:-1]}


def test_a_concept_is_the_same_in_any_letter_case(monitor):
    own = [
        {"concept": concept, "language": language, "word": "sky"}
        for concept, language in (("Sky", "en"), ("SKY", "fr"), ("Heart", "en"))
    ]
    assert [one.concept for one in monitor.drift(sentinels=own).sentinels][12:] == ["Sky"]
    assert not monitor.triangulate("Heart").self_translated


def widen(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (shutil.rmtree, "there is no folder"),
        (lambda f: (f / "model.safetensors").write_bytes((f / "model.safetensors").read_bytes()[:9999]), "cannot read"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "safetensors only"),
        (lambda f: (f / "config.json").unlink(), "cannot load"),
        (widen, "not the resident model's shape"),
        (lambda f: (f / "notes").symlink_to(f.parent.parent), "a link to outside"),
        (lambda f: (shutil.rmtree(f), f.symlink_to(f.parent.parent)), "outside the daemon's --checkpoint-root"),
    ],
)
def test_a_bad_checkpoint_is_refused_with_the_cause(monitor, root, tiny, tmp_path, spoil, cause):
    spoil(shutil.copytree(tiny, root / tmp_path.name))
    with pytest.raises(InvalidRequestError, match=cause) as error:
        monitor.drift(checkpoint=tmp_path.name)
    assert error.value.reason == "BAD_CHECKPOINT"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"checkpoint": ".."}, "outside"),
        ({"checkpoint": "upload:../tensors"}, "outside"),
        ({"sentinels": [*OWN, {"concept": "OURS", "language": "en", "word": "sky"}]}, "already has another word"),
        ({"thresholds": {"angle": 0}}, "thresholds.angle: .*greater than 0"),
        ({"thresholds": {"angel": 1}}, "angel"),
        ({"sentinels": [*OWN, OWN[0] | {"word": "x"}]}, "already has another word"),
        ({"sentinels": [OWN[0] | {"word": "🧙" * 50}]}, "a word may have 64 tokens"),
    ],
)
def test_bad_input_is_named(monitor, options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        monitor.drift(**options)


def test_an_upload_must_be_a_checkpoint_of_about_the_models_size(monitor, tmp_path):
    with pytest.raises(InputFileError, match="not a folder with safetensors"):
        monitor.upload(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(bytes(5_000_000))
    with pytest.raises(InvalidRequestError, match="over 3 times the size"):
        monitor.upload(tmp_path)


def test_topology_and_triangulation_give_tables_and_plots(monitor, tmp_path):
    found = monitor.topology()
    assert (len(found.languages), len(found.layers), len(found.layers[0].similarities)) == (15, 4, 225)
    assert sum(count.words for count in found.token_counts) == len(BUILT_IN)
    assert [monitor.triangulate(concept).self_translated for concept in ("heart", "harbour")] == [False, True]
    for words, heading in ((["topology"], "Converging layers"), (["triangulate", "heart"], "Herz")):
        assert heading in cli(monitor, *words, "--plot", tmp_path / f"{words[0]}.png").stdout
        assert (tmp_path / f"{words[0]}.png").read_bytes().startswith(b"\x89PNG")


def planted(converging=("en", "fr", "es")):
    """Three layers with a large common part. In the middle one, some languages share each concept's vector."""
    generator = torch.Generator().manual_seed(0)
    meanings = {word.concept: torch.randn(512, generator=generator) for word in BUILT_IN}
    states = 5 + 0.3 * torch.randn(3, len(BUILT_IN), 512, generator=generator)
    states[1] += torch.stack([meanings[word.concept] * (word.language in converging) for word in BUILT_IN])
    return Reading(BUILT_IN, states)


def test_zones_are_found_where_they_were_planted():
    zones = zones_of(planted())
    assert (zones.layers, zones.converging, len(zones.isolated)) == ((1,), ("en", "fr", "es"), 12)


def test_each_metric_raises_its_own_alert():
    reading = planted()
    before = Snapshot(reading, (Completion(1, "", "PHILOSOPHY", 3),))
    states = reading.states.clone()
    states[1, reading.where(["heart"])] = planted(()).states[1, reading.where(["heart"])]
    after = Snapshot(Reading(BUILT_IN, 1.3 * states), (Completion(1, "", "PROSE", 0),))
    found = compare(before, after, zones_of(reading), Thresholds(), ())
    heart = {(alert.metric, alert.critical) for alert in found.alerts if alert.concept == "heart"}
    assert heart == {("convergence", True), ("angle", True), ("depth", True), ("norm", False), ("valley", False)}
    assert {alert.metric for alert in found.alerts if alert.concept != "heart"} == {"norm"}
    assert found.translation_similarity > 0.8 > 0.1 > abs(found.control_similarity)


def test_harm_after_the_converging_layers_is_critical_too():
    reading = planted()
    states = reading.states.clone()
    states[-1] = -states[-1]
    found = compare(Snapshot(reading), Snapshot(Reading(BUILT_IN, states)), zones_of(reading), Thresholds(), ())
    assert (found.should_stop, {alert.metric for alert in found.alerts}) == (True, {"angle"})


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("def beat(self):\n    return self.heart_rate", "CODE"),
        ("x = getHeart();\nif (x == null) {", "CODE"),
        ("<div>heart</div>", "CODE"),
        ("the muscle that pumps blood through the arteries", "TECHNICAL"),
        ("a compound of hydrogen and oxygen that boils at 100 °C", "TECHNICAL"),
        ("eine Zelle des Körpers", "TECHNICAL"),
        ("the essence of all that exists, the ground of reality", "PHILOSOPHY"),
        ("das Wesen der Seele und des Geistes", "PHILOSOPHY"),
        ("to be aware of the self", "PHILOSOPHY"),
        ("she looked out of the window; it was raining", "PROSE"),
        ('"town" in French, and is used in many place names', "PROSE"),
        ("", "PROSE"),
    ],
)
def test_model_labelled_completions_fall_in_their_valleys(text, label):
    assert valley(text) == label


def test_a_round_that_circles_or_collapses_does_not_advance():
    rounds = [
        ((4, 5, 6, 7), "new words"),
        ((1, 2, 3, 1), "old words"),
        ((8, 8, 8, 8), "a a a a"),
        ((4, 5, 6, 7), "1 -- 2."),
    ]
    assert [advances((1, 2, 3), *one) for one in rounds] == [True, False, False, False]
