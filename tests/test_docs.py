"""The manual names only commands, flags, make targets and pages that exist."""

import re
from pathlib import Path

import pytest
from typer.main import get_command

from resect.cli.main import app
from resect_server.main import app as daemon

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def commands(page, program):
    """Indented, or between backticks."""
    return re.findall(rf"(?m)(?:^    |`){program} ([^`#\n]+)", page.read_text(encoding="utf-8"))


def flags(command):
    return {"--help"} | {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_commands_and_their_flags_exist(page):
    cli = get_command(app)
    for line in commands(page, "resect"):
        named = [cli.commands[word] for word in line.split() if word in cli.commands][:1]
        assert named or "COMMAND" in line or line.startswith("--"), line
        assert set(re.findall(r"--[a-z-]+", line)) <= flags(cli).union(*map(flags, named)), line
    for line in commands(page, "resectd"):
        assert set(re.findall(r"--[a-z-]+", line)) <= flags(get_command(daemon)), line
    for line in commands(page, "make"):
        assert f"\n{line.split()[0]}:" in (ROOT / "Makefile").read_text(encoding="utf-8"), line


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)
