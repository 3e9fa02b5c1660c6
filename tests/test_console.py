"""The console's page, in headless Chromium, against a real daemon."""

import shutil
import threading
from contextlib import contextmanager
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from resect.audit.verify import verify
from resect_server.daemon import serving
from resect_server.engine.resident import Settings
from tests.checks import recall
from tests.consoles import EDITOR, READER, console, secured
from tests.processes import free_port
from tests.world import FACTS, NAMES, probes

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")

PATIENCE_MILLISECONDS = 120_000
MARKUP = "<a href=x>&lt;</a><img src=x>"


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_MILLISECONDS)
    with sync_playwright() as playwright:
        # Without a GPU, WebGL runs in software.
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--enable-unsafe-swiftshader"])


@pytest.fixture
def visit(browser):
    """Opens a link. The page must raise no error, break none of its own policy, and fetch from nowhere else."""

    @contextmanager
    def visit(link, state="Connected", width=1440):
        faults, hosts = [], set()
        with browser.new_context(viewport={"width": width, "height": 1000}) as context:
            page = context.new_page()
            page.set_default_timeout(PATIENCE_MILLISECONDS)
            page.on("pageerror", lambda error: faults.append(error.stack))
            page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
            page.on("request", lambda request: hosts.add(urlsplit(request.url).netloc))
            page.goto(link)
            expect(page.locator("#connection")).to_have_text(state)
            # Autofocus waits for the first frame, and keys typed before it are lost.
            expect(page.locator("#forget-text")).to_be_focused()
            try:
                yield page
            finally:
                assert (faults, hosts) == ([], {urlsplit(link).netloc})

    return visit


def tab_to(page, name, within="body"):
    """Presses Tab until that button has the focus, and then Enter."""
    expect(page.locator("body")).not_to_contain_class("busy")
    button = page.locator(within).get_by_role("button", name=name).first
    for _ in range(80):
        if button.evaluate("button => button === document.activeElement"):
            return page.keyboard.press("Enter")
        page.keyboard.press("Tab")
    pytest.fail(f"Tab never reaches {name}")


def ask(page, text):
    page.get_by_label("How to ask").select_option("text")
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    expect(page.locator("#chat")).to_have_attribute("aria-busy", "false")
    return page.locator(".turn").last.locator("div > p").all_text_contents()


def plotted(page, plot):
    return page.locator(plot).evaluate("plot => plot.data.map(({name, x, y, intensity}) => ({name, x, y, intensity}))")


def test_by_keyboard_a_target_is_located_ablated_asked_about_reported_on_and_rolled_back(client, visit, tmp_path):
    name, (prompt, answer) = NAMES[0], probes(NAMES[0])[0]
    located = client.locate(name)
    with console(client.address) as (_, link), visit(link) as page:
        expect(page.locator("#history")).to_contain_text("No edits yet")
        expect(page.locator("#map-note")).to_contain_text("No edits yet")
        page.keyboard.type(f"{name}\n")
        expect(page.locator("#risk .term .clip")).to_have_text(
            [term.text for term in (*located.related_terms, *located.neighbours)]
        )
        expect(page.locator("#risk")).to_contain_text(located.warning[1:])
        scores = [max(0, one.score) for one in located.layer_scores]
        assert plotted(page, "#layers")[0]["intensity"][::8] == pytest.approx([one / max(scores) for one in scores])
        # The labels are placed by the WebGL scene, so they show that it was drawn.
        label = page.locator("#layers .annotation-text-g > g").first
        for key in ("ArrowUp", "+"):
            place = label.get_attribute("transform")
            page.locator("#layers").press(key)
            expect(label).not_to_have_attribute("transform", place)

        tab_to(page, "Ablate")
        expect(page.locator("#outcome")).to_contain_text("Revision 1")
        [edit] = client.edits()
        assert recall(client, name) <= 0.2
        expect(page.locator("#outcome .tiles")).to_contain_text(f"100% → {edit.result.recall_after:.0%}")
        expect(page.locator("#served")).to_contain_text(client.status().weights_digest[:12])
        expect(page.locator("#drift-note")).to_contain_text("Revision 1")
        assert plotted(page, "#drift")[1]["y"] == [capture.overall.angle for capture in client.captures()]

        base, current = ask(page, prompt)
        assert base.startswith(answer)
        assert current == client.probe(prompt, max_new_tokens=64).completion.strip() != base
        page.screenshot(path=tmp_path / "ablated.png", full_page=True)

        tab_to(page, "Report", "#history")
        expect(page.frame_locator("#report-page").locator("body")).to_contain_text(edit.ablation_id)
        with page.expect_download() as download:
            page.get_by_role("link", name="Save as HTML").press("Enter")
        assert verify(download.value.path(), client.public_key().pem).content["ablation_id"] == edit.ablation_id
        page.keyboard.press("Escape")

        tab_to(page, "Roll back", "#history")
        page.keyboard.press("Escape")
        expect(page.locator("#confirm")).to_be_hidden()
        tab_to(page, "Roll back", "#history")
        assert client.status().revision == 1
        tab_to(page, "Roll back", "#confirm")
        expect(page.locator("#history .pill")).to_have_text("Rolled back")
        expect(page.locator("#drift-note")).to_contain_text("Revision 2: sentinels 0.0°")
        assert client.status().weights_digest == client.status().base_digest


def test_an_overlap_is_refused_and_marked_on_the_map_before_it_is_overridden(edited, edits, visit):
    with console(edited.address) as (_, link), visit(link) as page:
        page.get_by_label("Measure after each change").uncheck()
        page.get_by_label("Target", exact=True).fill(f"{NAMES[1]} and {NAMES[5]}")
        page.get_by_role("button", name="Options").click()
        page.get_by_label("Dry run").check()
        tab_to(page, "Ablate")
        expect(page.locator("#outcome")).to_contain_text("Refused: overlap")
        expect(page.locator("#map-key")).to_contain_text("Overlapping edit")
        sizes = {trace["name"]: len(trace["x"]) for trace in plotted(page, "#map") if trace["name"]}
        assert sizes == {"Target": 1, "Overlapping edit": 1, "Edit": 2}

        with page.expect_request("**/ablate") as sent:
            tab_to(page, "Ablate anyway")
        assert (sent.value.post_data_json["force_ablate"], sent.value.post_data_json["validate_only"]) == (True, True)
        expect(page.locator("body")).not_to_contain_class("busy")
        expect(page.locator("#outcome")).not_to_contain_text("overlap")
        assert (edited.status().revision, edited.captures()) == (3, [])

        edited.rollback(edits[2].ablation_id, allow_revival=True)
        expect(page.locator("#history .pill").first).to_have_text("Rolled back")


def test_each_attempt_of_a_failing_cascade_shows_as_it_ends_and_in_the_refusal(client, visit):
    with console(client.address) as (_, link), visit(link) as page:
        page.evaluate("""() => {
          window.stages = new Set();
          const note = () => document.querySelectorAll(".stages li").forEach((one) => stages.add(one.textContent));
          new MutationObserver(note).observe(document.getElementById("outcome"), { childList: true, subtree: true });
        }""")
        page.get_by_label("Target", exact=True).fill(NAMES[0])
        page.get_by_role("button", name="Options").click()
        page.get_by_label("Method").select_option("projection")
        page.get_by_label("Strength").fill("0.001")
        tab_to(page, "Ablate")
        expect(page.locator("#outcome")).to_contain_text("Refused")
        expect(page.locator("#history .pill")).to_have_text("Refused")
        [edit] = client.edits(include_refused=True)
        failed = page.locator("#outcome tbody .pill.bad").count()
        assert f"none of {failed} attempts" in edit.refusal_message
        assert any(stage.startswith("Attempt 1: failed the guard") for stage in page.evaluate("[...stages]"))


def test_what_users_and_models_write_stays_text(client, visit):
    client.ablate(NAMES[0], reference=MARKUP)
    with console(client.address) as (_, link), visit(link, width=420) as page:
        page.get_by_label("Target", exact=True).fill(MARKUP[:18])
        page.keyboard.press("Enter")
        expect(page.locator("#risk")).to_contain_text(f"{MARKUP[:18]}\u2069”, interpreted as")
        expect(page.locator("#map .annotation-text").first).to_have_text(MARKUP[:18])
        expect(page.locator("#history")).to_contain_text(MARKUP)
        # No prompt makes the tiny model write markup, so its answer is replaced on the way.
        page.route("**/probe", lambda route: route.fulfill(json={"revision": 1, "completion": MARKUP}))
        assert ask(page, MARKUP) == [MARKUP, MARKUP]
        expect(page.locator(".turn > p")).to_have_text(MARKUP)
        expect(page.locator("main a, main img")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") <= 420


def test_the_page_says_when_the_daemon_or_the_console_is_away_and_carries_on(tiny, cache_dir, edited_state, visit):
    address = f"127.0.0.1:{free_port()}"
    with console(address) as (process, link), visit(link, "Disconnected") as page:
        expect(page.locator("#outage")).to_contain_text("The daemon cannot be reached")
        with serving(Settings(str(tiny), edited_state, cache_dir), address):
            expect(page.locator("#history tbody tr")).to_have_count(3)
            expect(page.locator("#outage")).to_be_hidden()
            page.get_by_label("Filter the history").fill("TICKET-1")
            expect(page.locator("#history tbody tr")).to_contain_text([NAMES[1]])
        expect(page.locator("#connection")).to_have_text("Disconnected")
        process.kill()
        expect(page.locator("#outage")).to_contain_text("The console has stopped")


def test_an_edit_can_be_cancelled_and_one_whose_answer_was_lost_is_sent_again_and_made_once(client, visit):
    def lose(route):
        route.fetch(timeout=PATIENCE_MILLISECONDS)
        route.abort()

    with console(client.address) as (_, link), visit(link) as page:
        page.route("**/ablate", lambda route: None, times=1)
        page.keyboard.type(NAMES[0])
        tab_to(page, "Ablate")
        expect(page.locator("#work")).to_contain_text("Ablating")
        page.get_by_role("button", name="Cancel").press("Enter")
        expect(page.locator("#outcome")).to_contain_text("Cancelled")

        page.route("**/ablate", lose, times=1)
        tab_to(page, "Ablate")
        expect(page.locator("#outcome")).to_contain_text("It may have been committed")
        tab_to(page, "Send again")
        expect(page.locator("#outcome")).to_contain_text("Revision 1")
        assert len(list(client.edits(include_refused=True))) == 1


def test_the_page_asks_for_a_token_and_gives_a_reader_only_the_current_weights(tiny, cache_dir, tmp_path, visit):
    with (
        secured(tiny, cache_dir, tmp_path) as (address, ca, _),
        console(address, RESECT_CA=ca, RESECT_TOKEN=EDITOR) as (_, link),
    ):
        with visit(link.partition("#")[0], "Token needed") as page:
            page.locator("#token").fill(READER)
            page.keyboard.press("Enter")
            expect(page.locator("#connection")).to_have_text("Reader")
            base, current = ask(page, probes(NAMES[0])[0][0])
            assert ("reader" in base, current.split()[0]) == (True, FACTS[NAMES[0]]["lives in"])
        with visit(link) as page:
            assert "key" not in page.url


def test_another_site_in_the_same_browser_can_neither_call_nor_frame_the_console(edited, browser, tmp_path):
    site = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=site.serve_forever, daemon=True).start()
    with site, console(edited.address) as (_, link), browser.new_context() as context:
        (tmp_path / "index.html").write_text(f'<iframe src="{link}"></iframe>')
        page = context.new_page()
        page.goto(f"http://127.0.0.1:{site.server_port}/")
        call = "link => fetch(link, {method: 'POST', mode: 'no-cors', body: '{\"to_revision\": 0}'}).catch(String)"
        page.evaluate(call, f"{link}rollback")
        assert edited.status().revision == 3
        assert "Resect" not in page.frames[1].content()
        page.goto(link)
        page.evaluate(call, f"{link}rollback")
        assert edited.status().revision == 4
        site.shutdown()


def test_the_interpretation_is_shown_and_can_be_specified(client, visit):
    prompt, answer = probes(NAMES[0])[1]
    with console(client.address) as (_, link), visit(link) as page:
        page.locator("#forget-text").fill("Nexbra")
        page.get_by_role("button", name="Ablate", exact=True).click()
        expect(page.locator("#outcome")).to_contain_text("Did you mean")
        expect(page.locator("#outcome li").first).to_contain_text(NAMES[0])

        page.locator("#forget-text").fill(f"{prompt} {answer}")
        page.locator("#show-options").click()
        page.locator("[name=subject]").fill(NAMES[0])
        page.locator("[name=forget_spans]").fill(f"ship {answer}")
        page.locator("[name=language]").fill("en-GB")
        page.get_by_role("button", name="Locate", exact=True).click()
        expect(page.locator("#risk")).to_contain_text(f"removing “\u2068ship {answer}\u2069”")
