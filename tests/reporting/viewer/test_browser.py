import errno
import re
import select
import socket
import socketserver
import threading
from contextlib import suppress

import numpy as np
import pytest
from playwright.sync_api import expect

import tilestream as ts
from tests.reporting.viewer.conftest import ODD_ID
from tests.reporting.viewer.test_pictures import decoded
from tests.support.browser import chromium

COMMENT = """<script>alert(1)</script> `${x}` "fold" é"""


@pytest.fixture(scope="module")
def url(client):
    """The viewer's address at another host name and port, as SSH forwards it."""

    def forward(browser, *_):
        with socket.create_connection(("127.0.0.1", client.viewer.port)) as viewer, suppress(OSError):
            other = {browser: viewer, viewer: browser}
            while data := (sender := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[sender].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), forward) as tunnel:
        threading.Thread(target=tunnel.serve_forever, args=[0.05], daemon=True).start()
        yield client.viewer.url.replace(f"127.0.0.1:{client.viewer.port}", f"localhost:{tunnel.server_address[1]}")
        tunnel.shutdown()


@pytest.fixture(scope="module")
def tab(url):
    """One tab serves all the tests, because starting one takes longer than a test."""
    expect.set_options(timeout=60_000)
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1400, "height": 800})
        page.set_default_timeout(60_000)
        page.faults, own = [], url.partition("?")[0]
        page.on("pageerror", lambda error: page.faults.append(error))
        page.on("dialog", lambda dialog: (page.faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(own) or page.faults.append(request.url))
        page.on("websocket", lambda opened: opened.url[2:].startswith(own[4:]) or page.faults.append(opened.url))
        page.on("console", lambda message: "AG Grid" in message.text and page.faults.append(message.text))
        yield page


@pytest.fixture
def page(tab, analysed):
    yield tab
    tab.evaluate("sessionStorage.clear()")
    analysed.run.decide(list(analysed.run.decisions() | analysed.run.comments()), None)
    assert tab.faults == []


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def wait_for_slide(page, slide_id):
    expect(page.locator(".top-bar .title")).to_have_text(slide_id)
    expect(page.locator(".scale-bar")).to_contain_text("µm")


def decisions(run):
    return {name: (each.status, each.comment) for name, each in run.decisions().items()}


def test_a_cohort_is_reviewed_from_the_keyboard(page, url, analysed, monkeypatch):
    page.goto(url)
    expect(page.locator(".preview .title")).to_have_text(ODD_ID)
    assert "token" not in page.url
    expect(page.locator("[row-index='0'] [col-id=mask] img")).to_have_js_property("naturalWidth", 160)
    press(page, "c")
    page.keyboard.insert_text(COMMENT)
    press(page, "Enter", "r", "a", "ArrowDown", "a", "r", "u")
    expect(page.locator(".counts")).to_contain_text(re.compile("2 accepted.*1 rejected"))
    expect(page.locator("[row-index='0'] [col-id=comment]")).to_have_text(COMMENT)
    expect(page.locator(".preview .title")).to_have_text("demo-4")
    saved = {ODD_ID: ("rejected", COMMENT), "demo-1": ("accepted", ""), "demo-3": ("accepted", "")}
    page.wait_for_function("viewer.row.data.id === 'demo-4' && viewer.row.data.decision === 'undecided'")

    def read_only(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    with monkeypatch.context() as patch:
        press(page, "c", "x", "Enter")  # When it shows, the server has handled every earlier key.
        expect(page.locator("[row-index='4'] [col-id=comment]")).to_have_text("x")
        assert decisions(analysed.run) == saved and analysed.run.comments()["demo-4"] == "x"
        patch.setattr("tilestream.runs.decisions.replace_file", read_only)
        press(page, "a")
        expect(page.get_by_text(re.compile("Nothing was saved.*Read-only file system"))).to_be_visible()
        expect(page.locator("[row-index='4'] [col-id=decision]")).to_have_text("undecided")

    analysed.run.decide(["demo-1", "demo-3"], None)
    page.evaluate("dispatchEvent(new Event('focus'))")
    expect(page.locator("[row-index='1'] [col-id=decision]")).to_have_text("undecided")
    expect(page.locator(".counts")).to_contain_text("0 accepted")

    page.get_by_text("1 rejected").click()
    expect(page.locator("[row-index] [col-id=id]")).to_have_text([ODD_ID])
    page.locator("[row-index='0'] [col-id=id] a").click()
    wait_for_slide(page, ODD_ID)
    expect(page.locator(".comment input")).to_have_value(COMMENT)
    expect(page.locator(".scan img").first).to_have_js_property("naturalWidth", 512)
    analysed.run.decide(ODD_ID, "rejected", "from another tab")
    press(page, "c", "Enter", "x")  # The field is left unchanged, so its old text must not be saved.
    expect(page.locator(".badge")).to_have_text("undecided")
    assert analysed.run.comments()[ODD_ID] == "from another tab"


def test_the_next_slide_follows_the_tables_filter_and_order(page, url, client, analysed):
    page.goto(url)
    expect(page.locator(".preview .title")).to_have_text(ODD_ID)
    page.get_by_label("True p16 Filter Input").fill("positive")
    positive = [row["id"] for row in client.get("/rows").json() if row.get("prediction2") == "positive"]
    expect(page.locator(".preview .title")).to_have_text(positive[0])
    header = page.locator(".ag-header-cell[col-id=id] .ag-header-cell-text")
    for direction in ("ascending", "descending"):
        header.click()
        expect(page.locator(f"[col-id=id][aria-sort={direction}]")).to_be_visible()
    expect(page.locator(".preview .title")).to_have_text(positive[-1])
    page.locator("[row-index='0'] [col-id=status]").click()
    press(page, "Enter")
    wait_for_slide(page, positive[-1])

    press(page, "1", "c")
    page.keyboard.type("a tear")
    press(page, "Enter", "r")
    wait_for_slide(page, positive[-2])
    assert decisions(analysed.run) == {positive[-1]: ("rejected", "a tear")}
    assert "show=tissue:1" in page.url
    press(page, "u")
    wait_for_slide(page, positive[-1])
    assert decisions(analysed.run) == {}
    press(page, "n")
    wait_for_slide(page, positive[-2])
    press(page, "Escape")
    expect(page.locator("[row-index='1'] [col-id=id]")).to_have_text(positive[-2])
    expect(page.locator(".preview .title")).to_have_text(positive[-2])
    press(page, "ArrowDown")
    expect(page.locator(".preview .title")).to_have_text(positive[-3])


def test_a_link_restores_the_view_and_a_click_finds_the_tile_under_it(page, url, analysed, tmp_path):
    run = analysed.run
    page.goto(url.replace("/?", "/slide?id=demo-2&at=700,800,0&show=clusters:1&"))
    wait_for_slide(page, "demo-2")
    expect(page.locator(".scale-bar .bar")).to_have_css("width", "100px")
    expect(page.locator(".scale-bar")).to_contain_text("50 µm")
    expect(page.locator(".scan img").first).to_have_css("mix-blend-mode", "normal")
    page.wait_for_function("document.querySelector('.overlay img') && [...document.images].every(i => i.complete)")
    area, clusters = (
        page.locator(".leaflet-container").bounding_box(),
        ts.tile_map(run, "demo-2", run.path / "clusters"),
    )
    centre = np.array([area["x"] + area["width"] / 2, area["y"] + area["height"] / 2])
    near = np.flatnonzero(np.abs(clusters.coords - (640, 740)).max(axis=1) < 260)
    screen = decoded(page.screenshot(style=".navigator { display: none }"), "RGB")
    for inset in (3, 124):
        x, y = (clusters.coords[near] + inset - (700, 800) + centre).astype(int).T
        assert len(x) > 9 and np.abs(screen[y, x] - clusters.scale.colours[clusters.values[near]]).max() <= 1

    x, y = corner = clusters.coords[near[0]]
    page.mouse.click(*(corner + 120 - (700, 800) + centre))
    cluster = clusters.scale.names[clusters.values[near[0]]]
    expect(page.locator(".tile-values")).to_contain_text(re.compile(f"x{x}y{y}.*Clusters{cluster}"))
    nearest = ts.search(run, "demo-2", int(x), int(y), count=1, out=tmp_path / "search").table("nearest.csv").iloc[0]
    expect(page.get_by_text("Cosine similarity")).to_be_visible()
    link = page.locator(".similar-tiles a").first
    expect(link).to_have_attribute("href", re.compile(f"id={nearest.slide_id}&tile={nearest.x},{nearest.y}&show=clus"))

    press(page, "8", "t")
    page.wait_for_url(re.compile("show=classify:0.65$"))
    expect(page.get_by_text("most attended")).to_be_visible()
    expect(page.get_by_text("Most attention for p16")).to_be_visible()
    expect(page.locator(".tile-values")).to_contain_text("p16" + page.locator(".top-tiles .tile").first.inner_text())
    page.wait_for_function("/at=\\d+,\\d+,0&tile/.test(location.search) && !location.search.includes('700,800')")
    tile, values = re.search(r"tile=\d+,\d+", page.url)[0], page.locator(".tile-values").text_content()
    page.reload()
    expect(page.locator(".selected-tile")).to_be_in_viewport()
    assert tile in page.url and page.locator(".tile-values").text_content() == values

    scale, navigator = 150 / run.record("demo-2")["width"], page.locator(".navigator").bounding_box()
    page.mouse.click(navigator["x"] + 30, navigator["y"] + 120)
    page.wait_for_url(re.compile(rf"at={30 / scale // 10:.0f}\d,{120 / scale // 10:.0f}\d,0&"))
    frame = page.locator(".viewport").bounding_box()
    assert frame["width"] == pytest.approx(area["width"] * scale, abs=1)
    assert frame["y"] + frame["height"] / 2 - navigator["y"] == pytest.approx(120, abs=1)


def test_a_missing_slide_gives_a_message_and_its_overlays_still_show(page, url):
    page.goto(url.replace("/?", "/slide?id=gone&show=focus:0.5&"))
    expect(page.locator(".over-map")).to_contain_text("give its folder as --slides")
    expect(page.locator(".overlay img").first).to_have_js_property("naturalWidth", 512)
    expect(page.locator(".overlay")).to_have_css("opacity", "0.5")
    press(page, "n")
    expect(page.locator(".over-map")).to_contain_text("unreadable failed")
