"""Image classifiers as the resident model: Probe, vectors, confounds, the methods, and the life of an edit."""

import json
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageClassification, ViTConfig, ViTForImageClassification

from benchmarks.digits import as_examples
from resect import (
    DamageBudgetExceededError,
    Example,
    InvalidRequestError,
    NotForgottenError,
    NothingToForgetError,
    OverlapError,
    RefusalError,
    WouldReviveError,
)
from resect.audit.verify import verify
from resect_server.debias.criteria import BiasSets, Measurement
from resect_server.debias.guard import HeldOut, figures_on
from resect_server.engine.debias import is_back
from resect_server.engine.study import Study
from resect_server.engine.worker import Job
from resect_server.errors import StartError
from resect_server.progress import silent
from tests import pictures

STEPS = 150


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    return pictures.save_own(tmp_path_factory.mktemp("own"))


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return str(pictures.save_teacher(tmp_path_factory.mktemp("teacher")))


@pytest.fixture
def start(serve, own, teacher, tmp_path):
    @contextmanager
    def start(model=own, **options):
        with serve(tmp_path / "state", model, **{"factory": pictures.FACTORY, "teacher": teacher} | options) as client:
            yield client

    return start


@pytest.fixture
def client(start):
    with start() as client:
        yield client


def colour(client, paired=True, **more):
    sets = pictures.specks(60, paired), pictures.labelled(200, 2), pictures.labelled(60, 3, "reversed")
    return dict(zip(("positive", "training", "test"), map(client.upload_examples, sets), strict=True)) | more


def by_colour_alone():
    return [Example(image=one.image, label=int(one.label == "blue")) for one in pictures.specks(40)]


def loaded(folder):
    model = pictures.Own()
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return model.eval()


def chances(answer):
    return torch.tensor(
        [[c.score for c in sorted(one.classes, key=lambda c: c.label)] for one in answer.classifications]
    )


def test_probe_gives_the_networks_own_scores(client, own):
    images, examples = pictures.bars(6, 4, "reversed")[0], pictures.labelled(6, 4, "reversed")
    expected = loaded(own)(images).softmax(1).detach()
    assert torch.allclose(chances(client.probe(images=[one.image for one in examples])), expected, atol=1e-5)
    answer = client.probe(examples=client.upload_examples(examples))
    assert torch.allclose(chances(answer), expected, atol=1e-5)
    assert answer.figures.accuracy == 0
    assert [(group.group, group.count) for group in answer.figures.groups] == [("flat", 3), ("upright", 3)]
    status = client.status()
    assert (status.modality, status.bottleneck) == ("image", "second")


def test_steering_moves_one_answer_and_no_weight(client):
    flat, concept = [pictures.labelled(1, 4)[0].image], client.upload_examples(pictures.specks(20))
    before, steering = client.probe(images=flat), {"positive": concept, "value": "blue", "strength": 3}
    steered = client.probe(images=flat, steering=steering)
    assert [one.classifications[0].classes[0].label for one in (before, steered)] == ["flat", "upright"]
    controls = [client.probe(images=flat, steering=steering | {"random": True}, seed=seed) for seed in range(5)]
    assert [one.steering_norm for one in controls] == pytest.approx([steered.steering_norm] * 5)
    assert max(chances(one)[0, 1] for one in controls) < chances(steered)[0, 1]
    assert client.probe(images=flat) == before


def test_the_confound_check_tells_a_biased_model_from_a_sound_one_on_the_same_data(client, serve, tmp_path):
    found = client.locate("colour", concept=colour(client))
    assert {(c.value, c.mixed_with) for c in found.confounds if c.confounded} == {("red", "flat"), ("blue", "upright")}
    assert "distill" in found.warning
    assert [(v.value, v.accuracy > 0.9, v.tcav[0].label) for v in found.vectors] == [
        ("blue", True, "upright"),
        ("red", True, "flat"),
    ]
    (tmp_path / "sound").mkdir()
    with serve(tmp_path / "other", pictures.save_own(tmp_path / "sound", "random"), factory=pictures.FACTORY) as sound:
        found = sound.locate("colour", concept=colour(sound))
    assert len(found.confounds) == 2
    assert not found.warning


def test_auto_takes_the_best_method_that_the_examples_allow(client):
    concept, unpaired = colour(client), colour(client, paired=False)
    bare = {"positive": concept["positive"], "validation": concept["training"]}
    methods = [client.locate("colour", concept=one).auto_method for one in (concept, unpaired, bare)]
    assert methods == ["paired", "distill", "mean_difference"]


def test_a_paired_edit_is_exported_restarted_and_reported(start, own, tmp_path):
    assert pictures.accuracy(loaded(own), "reversed") < 0.4
    with start(memory="chroma") as client:
        concept = colour(client, steps=STEPS)
        edit = client.ablate("colour", concept=concept)
        figures = edit.debiasing
        assert (edit.kind, edit.method, figures.layer) == ("bias", "paired", "second")
        assert figures.test_before.accuracy < 0.4 < 0.9 < figures.test_after.accuracy
        assert figures.test_before.bias == pytest.approx(figures.before.accuracy - figures.test_before.accuracy)
        ratios = (
            figures.after.bias / figures.before.bias,
            figures.after.composite_bias / figures.before.composite_bias,
            figures.test_after.bias / figures.test_before.bias,
        )
        assert edit.recall_after == pytest.approx(max(ratios))
    with start(memory="chroma") as client:
        assert client.status().weights_digest == edit.weights_digest
        assert client.probe(examples=concept["test"]).figures.accuracy == figures.test_after.accuracy
        assert client.probe(examples=concept["test"], base=True).figures.accuracy == figures.test_before.accuracy
        export = client.export(tmp_path / "export").folder
        assert min(pictures.accuracy(loaded(export), colours) for colours in ("reversed", "biased")) > 0.9
        assert client.evaluate(edit.ablation_id).verdict == "FORGOTTEN"
        assert client.evaluate(edit.ablation_id, checkpoint=client.upload(own)).verdict == "NOT_FORGOTTEN"
        report = client.report(edit.ablation_id)
        (tmp_path / "report.html").write_text(report.html)
        assert verify(tmp_path / "report.html", client.public_key().pem.encode(), export).kind == "report"
        assert "Test: group flat (30)" in report.html
        assert "Validation: bias on composites" in report.html
        assert concept["positive"] not in json.dumps(client.report(edit.ablation_id, redact=True).json)
        with pytest.raises(OverlapError, match="points of accuracy") as refusal:
            client.ablate("hue", concept=concept | {"positive": client.upload_examples(pictures.specks(30))})
        assert refusal.value.past_concept == "colour"
        with pytest.raises(InvalidRequestError, match="adapter"):
            client.export(tmp_path / "adapter", adapter=True)


def test_rollback_of_a_distilled_resnet_is_bit_exact(start, teacher, tmp_path):
    base = pictures.save_pretrained(pictures.trained(pictures.resnet()), tmp_path / "resnet")
    original = load_file(base / "model.safetensors")
    assert any("running_var" in key for key in original)
    with start(base, factory="") as client:
        concept = colour(client, paired=False, steps=STEPS, layer="resnet.embedder.embedder.convolution")
        before = client.probe(examples=concept["test"])
        edit = client.ablate("colour", concept=concept, cascade_threshold=10)
        assert (edit.method, edit.debiasing.teacher) == ("distill", teacher)
        export = client.export(tmp_path / "edited").folder
        served = chances(client.probe(examples=concept["test"]))
        reloaded = AutoModelForImageClassification.from_pretrained(export)
        assert torch.allclose(reloaded(pictures.bars(60, 3, "reversed")[0]).logits.softmax(1), served, atol=1e-4)
        assert not torch.allclose(served, chances(before), atol=0.1)
        client.rollback(edit.ablation_id)
        assert client.probe(examples=concept["test"]).classifications == before.classifications
        restored = client.export(tmp_path / "restored").folder
    assert (restored / "model.safetensors").read_bytes() == (base / "model.safetensors").read_bytes()


def test_a_transformer_whose_tensors_are_renamed_on_loading_is_edited_whole(start, tmp_path):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    config = ViTConfig(**shape, image_size=pictures.SIDE, patch_size=4, id2label=dict(enumerate(pictures.CLASSES)))
    base = pictures.save_pretrained(pictures.trained(ViTForImageClassification(config)), tmp_path / "vit")
    with start(base, factory="", damage_budget_pct=100) as client:
        concept = colour(client, steps=30)
        client.ablate("colour", concept=concept, cascade_threshold=100)
        served, export = chances(client.probe(examples=concept["test"])), client.export(tmp_path / "export").folder
    scores = AutoModelForImageClassification.from_pretrained(export)(pictures.bars(60, 3, "reversed")[0]).logits
    assert torch.allclose(scores.softmax(1), served, atol=1e-4)
    before, after = (load_file(folder / "model.safetensors") for folder in (base, export))
    assert all(not torch.equal(before[key], after[key]) for key in before if key.endswith("weight"))


def test_the_mean_difference_leaves_nothing_along_its_vector(start):
    with start(damage_budget_pct=100) as client:
        concept = colour(client, layer="scores")
        steering = {"positive": concept["positive"], "value": "red", "layer": "scores"}
        before = client.probe(examples=concept["test"], steering=steering).steering_norm
        client.ablate("colour", concept=concept, method="mean_difference", cascade_threshold=100)
        assert client.probe(examples=concept["test"], steering=steering).steering_norm < 0.05 * before


def test_the_guard_refuses_damage_and_leftovers_and_stores_the_refusal(client):
    concept = colour(client)
    # Where colour alone tells the classes apart, a model that ignores it must fail.
    with pytest.raises(DamageBudgetExceededError, match="accuracy fell") as refusal:
        client.ablate(
            "colour", concept=concept | {"validation": client.upload_examples(by_colour_alone()), "steps": 40}
        )
    strengths = [attempt.strength for attempt in refusal.value.attempts]
    assert strengths == sorted(strengths, reverse=True) != strengths[:1]
    assert "NOT FORGOTTEN" in client.report(refusal.value.ablation_id).html
    with pytest.raises(NotForgottenError, match="must fall by half"):
        client.ablate("colour", concept=concept, method="mean_difference", ablation_strength=1e-3)
    alike = [Example(image=pictures.specks(1)[0].image, label=one.label) for one in pictures.specks(10)]
    with pytest.raises(NothingToForgetError):
        client.ablate("nothing", concept=concept | {"positive": client.upload_examples(alike)})
    assert client.status().revision == 0


@pytest.mark.parametrize("has_test_set", [True, False])
@pytest.mark.parametrize("has_uniform_patches", [True, False])
def test_an_edit_that_only_equalises_the_concept_examples_is_refused(start, has_test_set, has_uniform_patches):
    with start(damage_budget_pct=100) as client:
        concept = colour(client) | ({} if has_test_set else {"test": ""})
        if has_uniform_patches:
            concept["positive"] = client.upload_examples(pictures.build_patches(20))
        with pytest.raises(NotForgottenError, match="the bias on the composites") as refusal:
            client.ablate("colour", concept=concept, method="mean_difference", cascade_threshold=100)
        [attempt] = refusal.value.attempts
        assert attempt.figures.bias < 0.1 < 0.5 < attempt.recall
        assert any("the test set" in failure for failure in attempt.failures) == has_test_set
        assert attempt.test.accuracy < 0.4
        assert client.status().revision == 0


def test_an_edit_is_refused_while_one_test_group_keeps_its_accuracy_gap(client):
    """The second group has swapped labels, so that no edit can close its gap."""
    images, labels = pictures.bars(20, 4)
    swapped = as_examples(images, label=(1 - labels).tolist(), group=["swapped"] * 20)
    test = client.upload_examples([*pictures.labelled(60, 3, "reversed"), *swapped])
    with pytest.raises(RefusalError, match="In the first, the bias on the test set") as refusal:
        client.ablate("colour", concept=colour(client, steps=STEPS, test=test), ablation_strength=4)
    first = refusal.value.attempts[0]
    assert (len(first.failures), first.test.accuracy > 0.7, first.test.worst_group_accuracy < 0.1) == (1, True, True)


def test_a_test_set_without_the_bias_does_not_block_an_edit(client):
    concept = colour(client, steps=STEPS, test=client.upload_examples(pictures.labelled(60, 3)))
    evaluation = client.evaluate(client.ablate("colour", concept=concept).ablation_id)
    assert evaluation.verdict == "FORGOTTEN"
    assert "the test set shows no significant bias" in evaluation.evaluations[0].findings[0]


def test_a_stored_edit_whose_bias_is_intact_fails_evaluate_and_its_recheck(start, monkeypatch):
    """The edit is committed as in state format 3, with no composite bias and no test bias."""
    residents, load_study = [], Study.of
    monkeypatch.setattr(
        Study, "of", lambda resident, request: residents.append(resident) or load_study(resident, request)
    )
    with start(damage_budget_pct=100) as client:
        concept = colour(client)
        with monkeypatch.context() as patch:
            patch.setattr(HeldOut, "composites", None)
            patch.setattr(BiasSets, "measure_bias", measure_without_test_bias)
            edit = client.ablate("colour", concept=concept, method="mean_difference", cascade_threshold=100)
        assert edit.recall_after < 0.2
        [evaluation] = client.evaluate(edit.ablation_id).evaluations
        assert evaluation.verdict == "NOT_FORGOTTEN"
        assert [finding.partition(" left on ")[2] for finding in evaluation.findings] == [
            "the composites",
            "the test set",
        ]
        resident = residents[0]
        assert is_back(
            resident, resident.current, resident.ledger.edit(edit.ablation_id), Job(lambda: None, silent, "")
        )


def measure_without_test_bias(sets, learner, answers=None):
    return Measurement(sets.held_out.measure(learner, answers), figures_on(learner, sets.test))


def test_an_edit_that_would_teach_a_bias_back_is_refused(client):
    first = client.ablate("colour", concept=colour(client, steps=STEPS))
    by_colour = client.upload_examples(by_colour_alone())
    shape = {"positive": client.upload_examples(pictures.labelled(40, 5, "random")), "training": by_colour}
    with pytest.raises(WouldReviveError) as refusal:
        client.ablate("shape", concept=shape | {"steps": STEPS, "use_teacher": False}, force_ablate=True)
    assert list(refusal.value.detail.revived_ablation_ids) == [first.ablation_id]
    assert client.status().weights_digest == first.weights_digest


def test_a_bias_that_comes_back_in_a_rollback_is_repaired(start):
    with start(damage_budget_pct=100) as client:
        concept = colour(client, layer="scores", test="")
        options = {"concept": concept, "method": "mean_difference", "cascade_threshold": 100}
        most = client.ablate("colour", ablation_strength=0.9, **options)
        rest = client.ablate("hue", force_ablate=True, **options)
        assert list(client.rollback(most.ablation_id).repaired_ablation_ids) == [rest.ablation_id]
        [evaluation] = client.evaluate().evaluations
        assert evaluation.debiasing.after.bias <= 0.5 * rest.debiasing.before.bias


def test_an_operation_debiases_and_a_purge_takes_the_sets_with_it(client, tmp_path):
    concept, spare = colour(client, steps=STEPS), client.upload_examples(pictures.specks(2))
    [outcome] = client.ablate_batch([{"forget_text": "colour", "concept": concept}]).outcomes
    assert outcome.recall_after < 0.5
    assert client.ablate_batch([{"forget_text": "colour", "concept": concept}]).outcomes[0].already_removed
    client.purge(outcome.ablation_id)
    assert [path.stem for path in (tmp_path / "state" / "examples").iterdir()] == [spare]
    assert "has been purged" in client.report(outcome.ablation_id).html


def test_bad_requests_name_their_cause(client):
    concept = colour(client)
    unknown = client.upload_examples([Example(image=one.image, label="cat") for one in pictures.specks(3)])
    image = pictures.specks(1)[0].image
    cased, partly = (
        client.upload_examples([Example(image=image, label=label) for label in ("red", "blue", odd)])
        for odd in ("Red", "")
    )
    cases = [
        ({"concept": concept | {"positive": cased}}, "differ only in case"),
        ({"concept": concept | {"positive": partly}}, "example 3 has no label"),
        ({"concept": None}, "only kind of target is a bias"),
        ({"concept": concept | {"layer": "third"}}, "no layer 'third'. Among its layers are first, norm"),
        ({"concept": concept | {"training": unknown}}, "'cat' is not the name or number of a class"),
        ({"concept": concept | {"training": "0" * 64}}, "concept.training: there is no set"),
        ({"concept": concept | {"positive": "../ledger"}}, "must be a name that UploadExamples gave"),
        ({"concept": concept | {"positive": unknown}}, "concept.negative: it is needed"),
        ({"concept": {"positive": concept["positive"]}}, "concept.validation"),
        ({"concept": concept | {"answers": ["he", "she"]}}, "takes a language model"),
        ({"concept": colour(client, paired=False), "method": "paired"}, "two or more pairs"),
        ({"concept": concept | {"use_teacher": True}}, "for the method distill"),
        ({"concept": concept, "method": "projection"}, "is not one of auto, mean_difference"),
        ({"concept": concept, "top_k_layers": 2}, "no meaning for a bias"),
        ({"concept": concept, "kind": "fact"}, "no other kind takes one"),
    ]
    for options, message in cases:
        with pytest.raises(InvalidRequestError, match=message):
            client.ablate("colour", **options)
    for call in (lambda: client.probe("A prompt"), client.drift, client.topology):
        with pytest.raises(InvalidRequestError, match="serves an image classifier"):
            call()


@pytest.mark.parametrize(
    ("factory", "message"),
    [("tests.pictures:Missing", "Missing"), ("benchmarks.lenet:lenet", "conv1.weight"), ("builtins:dict", "Module")],
)
def test_a_wrong_factory_stops_the_start(start, factory, message):
    with pytest.raises(StartError, match=message), start(factory=factory):
        pass


def test_a_timm_model_is_edited_and_reloads_in_timm(start, tmp_path):
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    plain = {"input_size": (3, 12, 12), "crop_pct": 1.0, "mean": (0, 0, 0), "std": (1, 1, 1)}
    model = pictures.trained(timm.create_model("test_resnet", num_classes=2, pretrained_cfg_overlay=plain))
    timm.models.save_for_hf(model, tmp_path / "base", {"label_names": list(pictures.CLASSES)}, safe_serialization=True)
    with start(tmp_path / "base", factory="", damage_budget_pct=100) as client:
        concept = colour(client, steps=STEPS)
        client.ablate("colour", concept=concept, cascade_threshold=100)
        served, export = chances(client.probe(examples=concept["test"])), client.export(tmp_path / "export").folder
    reloaded = timm.create_model(f"local-dir:{export}", pretrained=True).eval()
    images = pictures.bars(60, 3, "reversed")[0]
    assert torch.allclose(reloaded(images).softmax(1), served, atol=1e-4)
    assert not torch.allclose(model(images).softmax(1), served, atol=0.1)
