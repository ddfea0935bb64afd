"""The page at /, in a real browser."""

import shutil

import pytest

from tests.runtime.server.harness import Interpreter, Signer, several, until

playwright = pytest.importorskip("playwright.sync_api")
OFFLINE = [
    "--disable-background-networking",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("chromium is not on PATH: run tools/install_test_programs.sh")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=OFFLINE)


def send(page, text, options=""):
    page.get_by_label("Text").fill(text)
    page.get_by_label("Options").fill(options)
    page.get_by_role("button", name="Send").click()
    return page.locator("article").first


def answer(page, text, options=""):
    entry = send(page, text, options)
    entry.locator("small, .error").wait_for()
    return entry.locator("p, small").all_text_contents()[1:]


def test_it_streams_stops_counts_and_keeps_text_as_text_behind_a_key(browser, start):
    server = start(model_name="mine", api_keys=(b"key",))
    page = browser.new_page(http_credentials={"username": "", "password": "key"})
    page.goto(server.url)

    markup = "<img src=x onerror=\"document.title='run'\"><b>NaN</b>"
    output, facts = answer(page, markup)
    assert output == markup
    assert facts.startswith(f"{len(markup)} tokens in, {len(markup)} out")
    assert (page.locator("article img, article b").count(), page.title()) == (0, "t5_export")
    assert "read only its start" in answer(page, "a" * 70)[1]
    assert answer(page, "a", "<i>=1") == ["unknown parameter '<i>': leave it out"]
    assert answer(page, "a!") == ["a", "the model failed: MemoryError: no room"]

    entry = send(page, "so far~never")
    playwright.expect(entry.locator(".output")).to_have_text("so far", timeout=60_000)
    page.get_by_role("button", name="Stop").click()
    entry.get_by_text("Stopped.").wait_for()
    until(server.model.futures[-1].cancelled)
    assert answer(page, "again")[0] == "again"


def test_it_shows_a_real_models_text_and_its_n_best(browser, onnx_server, reference):
    page = browser.new_page()
    page.goto(onnx_server.url)
    text = "translate English to German: The house is wonderful."
    assert answer(page, text)[:1] == reference.generate([text])[0]
    shown = [line.partition("   (score")[0] for line in answer(page, text, "beam_size=2, n_best=2")[:2]]
    assert shown == reference.generate([text], num_beams=2, num_return_sequences=2)[0]


def test_it_translates_between_the_two_chosen_languages(browser, start):
    page = browser.new_page()
    page.goto(start(Interpreter().served()).url)
    source, target = (page.locator(f"select[name={name}]") for name in ("source", "target"))
    source.select_option(label="German")
    assert target.locator("option").all_text_contents() == ["(not given)", "English"]
    source.select_option(label="English")
    target.select_option(label="German")
    assert answer(page, "One <b>. Two.\n\nThree.")[0] == "ONE <b>. TWO.\n\nTHREE."


def test_it_chooses_among_models_and_their_adapters(browser, start):
    page = browser.new_page()
    page.goto(start(several(a=Signer("A"), b=Signer("B", adapters=("x", "y")), c=Interpreter())).url)
    model, adapter, target = (page.locator(f"select[name={x}]") for x in ("model", "adapter", "target"))
    assert answer(page, "hi")[0] == "A hi"
    assert (model.locator("option").all_text_contents(), adapter.is_visible()) == (["a", "b", "c"], False)
    model.select_option("b")
    assert answer(page, "hi")[0] == "B hi"
    adapter.select_option("y")
    assert (answer(page, "hi")[0], page.locator("article b").first.text_content()) == ("B:y hi", "b:y")
    assert answer(page, "hi", "beam_size=2,n_best=2")[0].startswith("B:y hi")
    model.select_option("c")
    target.select_option(label="German")
    assert answer(page, "One.")[0] == "ONE."
    model.select_option("a")
    assert (answer(page, "hi")[0], target.is_visible()) == ("A hi", False)

    page.goto(start(Signer("T", adapters=("x",)).served()).url)
    adapter.select_option("x")
    assert (answer(page, "hi")[0], model.is_visible()) == ("T:x hi", False)
