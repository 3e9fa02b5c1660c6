"""The proto as others meet it: its reference page, and a client generated for another language."""

import json
import os
import re
import shutil
import subprocess

import pytest

from resect.policy import SERVICE
from tests.checks import recall
from tests.world import NAMES, probes
from tools.api_reference import PAGE, ROOT, reference


def test_the_api_reference_is_what_the_proto_gives():
    assert PAGE.read_text(encoding="utf-8") == reference(), "run: python -m tools.api_reference"


def test_the_api_reference_has_every_rpc_and_no_link_that_leads_nowhere():
    page = reference()
    assert all(f"\n| {name} |" in page for name in SERVICE.methods_by_name)
    headings = {name.lower() for name in re.findall(r"^### (\w+)$", page, re.MULTILINE)}
    assert {"ablaterequest", "editstate"} <= set(re.findall(r"\]\(#(.*?)\)", page)) <= headings


@pytest.mark.install
@pytest.mark.skipif(not shutil.which("npm"), reason="Node is not installed")
def test_a_node_client_generated_from_the_proto_probes_ablates_and_reads_a_refusal(client, tmp_path):
    shutil.copytree(ROOT / "proto", tmp_path / "proto")
    left_out = shutil.ignore_patterns("node_modules", "generated")
    folder = shutil.copytree(ROOT / "examples/node", tmp_path / "examples/node", ignore=left_out)
    subprocess.run(["npm", "ci", "--no-audit", "--no-fund", "--ignore-scripts"], cwd=folder, check=True)
    subprocess.run(["npm", "run", "generate"], cwd=folder, check=True)
    prompt, answer = probes(NAMES[0])[0]

    def forget():
        environment = os.environ | {"RESECT_ADDRESS": client.address}
        command = ["node", "forget.js", NAMES[0], prompt]
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)

    said = json.loads(forget().stdout)
    assert answer in said["before"]
    assert said["after"] == client.probe(prompt, max_new_tokens=8).completion != said["before"]
    assert client.status().active_ablation_ids == [said["ablationId"]]
    assert recall(client, NAMES[0]) <= 0.2

    again = forget()
    assert (again.returncode, json.loads(again.stderr)["overlaps"]) == (1, [NAMES[0]])
