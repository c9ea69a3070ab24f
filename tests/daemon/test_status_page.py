"""The status page and the runbooks, in headless Chromium."""

import contextlib
import copy
import http.server
import os
import threading
import types

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys

from gpu_health.outputs import page
from programs import need
from rig import JOB, Node, becomes, soon

MARKUP = "<img src=x onerror=document.title=1>"
DESKTOP, PHONE = (1280, 800), (390, 664)  # a phone's screen, less its browser's bars
HOST = "node.test"  # unlike 127.0.0.1, the browser treats it as plain HTTP


class Browser(webdriver.Chrome):
    def js(self, expression, *arguments):
        return self.execute_script(f"return {expression}", *arguments)

    def one(self, selector):
        return self.find_element("css selector", selector)

    def texts(self, selector):
        found = self.js("[...document.querySelectorAll(arguments[0])].map(found => found.innerText)", selector)
        return [" ".join(text.split()) for text in found]

    def text(self, selector="body"):
        return " ".join(self.texts(selector))

    def selected(self):
        return self.js("getSelection().toString()")

    def resize(self, width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def fits_sideways(self):
        return self.js("document.documentElement.scrollWidth <= document.documentElement.clientWidth")

    def update(self):
        """What the page's timer does, without the wait."""
        soon(lambda: self.js("timer !== null && (clearTimeout(timer), refresh().then(() => true))"))


@pytest.fixture(scope="module")
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = need("chromium")
    quiet = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
    for flag in ("headless", "no-proxy-server", *quiet.split(), *(["no-sandbox"] if os.geteuid() == 0 else [])):
        options.add_argument(f"--{flag}")
    options.add_argument(f"--host-resolver-rules=MAP {HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with Browser(options, webdriver.ChromeService(need("chromedriver"))) as driver:
        driver.execute_cdp_cmd("Emulation.setTimezoneOverride", {"timezoneId": "Asia/Tokyo"})
        yield driver


@pytest.fixture
def browser(chromium):
    chromium.resize(*DESKTOP)
    chromium.get_log("browser")
    yield chromium
    chromium.get("about:blank")


@pytest.fixture(scope="module")
def sick_node(tmp_path_factory):
    """A daemon on eight GPUs, of which 0 and 7 are well."""
    with contextlib.closing(Node(tmp_path_factory.mktemp("page") / "node", gpus=8)) as node:
        node.set(1, mode="exclusive_process", processes=[(JOB, 900, None)])
        node.set(2, mode="prohibited")
        node.set(3, mode="prohibited")
        node.set(4, mig_pending=True)
        node.set(5, mig=True, instances=2, processes=[(JOB, 10_200, 1)])
        node.log(node.xid_line(6, 79))
        exporter = node.start("--poll.interval=2s", "--probe.interval=1h")
        soon(lambda: exporter.status()["gpus"][0]["proof"] and exporter.condition("gpu_lost"))
        yield exporter


@pytest.fixture
def proxy(sick_node):
    """Puts that daemon under a prefix. Its page shows `status`, which a test may change, unless there is a `reply`."""
    site = types.SimpleNamespace(status=sick_node.status(), reply=None)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/gpu1/":
                code, body = site.reply or (200, page.render(site.status))
                body = body.encode()
            else:
                answer = sick_node.get(self.path.removeprefix("/gpu1") if self.path.startswith("/gpu1/") else "/none")
                code, body = answer.status, answer.body
            self.send_response(code)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        site.url = f"http://{HOST}:{server.server_port}/gpu1/"
        yield site
        server.shutdown()


def card(index):
    return f".gpu:nth-child({index + 1})"


def lose(status, index):
    lost = status["gpus"][6]
    status["gpus"][index] |= copy.deepcopy({key: lost[key] for key in ("state", "available", "conditions")})


@pytest.mark.slow
def test_page_follows_the_node_through_the_exporters_death_and_return(node, browser):
    def background(scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        return int(browser.js("getComputedStyle(document.body).backgroundColor").removeprefix("rgb(").split(",")[0])

    node.process(JOB, "<b>bold</b>")
    node.set(0, name=MARKUP, mode="exclusive_process", processes=[(JOB, 900, None)])
    exporter = node.start("--owners.names")
    browser.get(exporter.url)
    assert MARKUP in browser.text() and "<b>bold</b>" in browser.text() and "1 of 2 GPUs too busy" in browser.title
    assert browser.texts("img, b, [src], link[href^=http]") == []
    assert background("dark") < 64 and background("light") > 192

    browser.js("getSelection().selectAllChildren(document.querySelector('.command code'))")
    command = browser.selected()
    node.xid(1, 95)
    soon(lambda: "Can't be used: xid_fault" in browser.text(card(1)) and "Xid 95" in browser.text("#recent-xids"))
    assert command and browser.selected() == command
    assert browser.get_log("browser") == []
    assert not browser.one("#stale").is_displayed()
    exporter.stop()
    soon(lambda: "does not answer" in browser.one("#stale").text)
    assert browser.title.startswith("STALE · 1 of 2 GPUs can't be used") and "xid_fault" in browser.text()

    oldest = browser.texts("#history time")[-1]
    node.start(f"--web.listen-address=127.0.0.1:{exporter.port}")
    soon(lambda: not browser.title.startswith("STALE"))
    soon(lambda: "Xid 95" in browser.text("#recent-xids"))  # the port opens before the first poll
    soon(lambda: browser.texts("#history time")[-1:] == [oldest])


def test_selection_focus_and_scroll_position_survive_an_update(proxy, browser):
    browser.resize(*PHONE)
    browser.get(proxy.url)
    button, code = browser.one(f"{card(2)} button"), browser.one(f"{card(2)} code")
    browser.js("arguments[0].focus(), getSelection().selectAllChildren(arguments[1])", button, code)
    lose(proxy.status, 0)
    proxy.status["gpus"][2]["conditions"].insert(0, proxy.status["gpus"][4]["conditions"][0])
    browser.js("arguments[0].closest('.condition').scrollIntoView()", code)
    top = browser.js("arguments[0].getBoundingClientRect().top", code)
    browser.update()
    assert "Can't be used: gpu_lost" in browser.text(card(0))
    assert (browser.selected(), browser.switch_to.active_element) == (code.text, button)
    assert browser.js("arguments[0].getBoundingClientRect().top", code) == pytest.approx(top, abs=2)

    proxy.status["gpus"][2]["conditions"].reverse()
    browser.update()
    assert browser.texts(f"{card(2)} .title") == ["compute_prohibited", "mig_change_pending"]
    assert (browser.selected(), browser.switch_to.active_element) == (code.text, button)


def test_an_updated_page_is_the_same_as_a_new_one(proxy, browser):
    browser.get(proxy.url)
    lose(proxy.status, 5)
    proxy.status["gpus"].reverse()
    del proxy.status["gpus"][3], proxy.status["history"][1]
    proxy.status["time"] = "2099-01-01T00:00:00Z"
    browser.update()
    updated = browser.js("main.outerHTML")
    browser.refresh()
    assert browser.js("main.outerHTML") == updated


def test_a_drag_goes_on_through_an_update(proxy, browser):
    browser.resize(1280, 1000)
    browser.get(proxy.url)
    code = browser.one(f"{card(2)} code")
    box = browser.js("arguments[0].getBoundingClientRect().toJSON()", code)

    def mouse(event, x, y):
        browser.execute_cdp_cmd(
            "Input.dispatchMouseEvent", {"type": event, "x": x, "y": y, "button": "left", "buttons": 1, "clickCount": 1}
        )

    mouse("mousePressed", box["left"] + 1, box["top"] + 8)
    mouse("mouseMoved", box["left"] + 60, box["top"] + 8)
    assert browser.selected().startswith("sudo") and browser.selected() != code.text
    proxy.status["probes_paused"] = True  # a note appears above
    lose(proxy.status, 0)
    browser.update()
    for event in ("mouseMoved", "mouseReleased"):
        mouse(event, box["right"] - 1, box["bottom"] - 8)
    assert "Probes are paused" in browser.text() and browser.selected() == code.text


@pytest.mark.parametrize(
    "reply",
    [
        lambda ours: (200, "<title>Log in</title><main>Log in</main>"),
        lambda ours: (200, ""),
        lambda ours: (200, ours[: ours.index('id="history"')]),
        lambda ours: (502, ours),
    ],
    ids=["login page", "empty", "cut off", "error"],
)
def test_a_reply_that_is_not_ours_makes_the_page_stale(proxy, browser, reply):
    browser.get(proxy.url)
    title, shown = browser.title, browser.text("main")
    proxy.reply = reply(page.render(proxy.status))
    browser.update()
    assert "is not the exporter's page" in browser.one("#stale").text
    assert (browser.title, browser.text("main")) == (f"STALE · {title}", shown)
    proxy.reply = None
    browser.update()
    assert (browser.title, browser.one("#stale").is_displayed()) == (title, False)


def test_the_first_screen_of_a_phone_names_the_unusable_gpus_worst_first(proxy, browser):
    browser.resize(*PHONE)
    browser.get(proxy.url)
    assert browser.text("h1") == "3 of 8 GPUs can't be used"
    assert list(zip(browser.texts(".names"), browser.texts(".what"), strict=True)) == [
        ("GPU 6", "Can't be used: gpu_lost"),
        ("GPU 2, 3", "Can't be used: compute_prohibited"),
        ("GPU 1", "Too busy for a new process: exclusive_held"),
        ("GPU 5 MIG 1", "Too busy for a new process: memory_full"),
        ("GPU 4", "Can be used, but degraded: mig_change_pending"),
    ]
    assert browser.js("document.querySelector('.problems').getBoundingClientRect().bottom") < PHONE[1]
    assert browser.fits_sideways()


def test_each_gpu_and_instance_says_whether_it_can_be_used_and_why(proxy, browser):
    browser.get(proxy.url)
    assert browser.texts(f"{card(5)} .verdict") == ["Can be used"] * 2 + ["Too busy for a new process: memory_full"]
    assert "Proof probe, " in browser.text(card(0)) and "Proof never (exclusive mode)" in browser.text(card(1))
    assert "Proof never (in use)" in browser.texts(".instance")[1]

    mismatch = {"reason": "driver_mismatch", "runbook": "docs/runbooks/driver_mismatch.md"}
    proxy.status["conditions"] = [proxy.status["gpus"][6]["conditions"][0] | mismatch]
    for gpu in proxy.status["gpus"]:
        for device in (gpu, *gpu["mig_instances"]):
            device |= {"state": "unavailable", "available": False, "conditions": []}
    browser.update()
    assert browser.texts(".verdict") == ["Can't be used: driver_mismatch on the whole node"] * 10
    assert browser.texts(".names") == ["GPU 0, 1, 2, 3, 4, 5, 6, 7"]
    browser.one(".instance .verdict a").click()
    assert browser.text(":target").startswith("Whole node: driver_mismatch")


@pytest.mark.parametrize("host", [HOST, "127.0.0.1"])
def test_copy_button(proxy, browser, host):
    command = f"echo '{host}  <a> & \"b\"' && {'long ' * 30}end"
    proxy.status["gpus"][2]["conditions"][0]["steps"] = [{"text": "Run this", "command": command}]
    browser.get(proxy.url.replace(HOST, host))
    assert browser.js("isSecureContext") == (host != HOST)
    assert browser.texts(f"{card(2)} .steps p") == ["Run this:"]
    browser.js("setTimeout = () => 0")  # or the button would soon say "Copy" again
    browser.one(f"{card(2)} button").click()
    becomes(lambda: browser.text(f"{card(2)} button"), "Copied")
    browser.js("document.body.appendChild(document.createElement('textarea')).focus()")
    ActionChains(browser).key_down(Keys.CONTROL).send_keys("v").key_up(Keys.CONTROL).perform()
    assert browser.one("textarea").get_property("value") == command


def test_reasons_lead_to_runbooks_and_back_behind_a_prefix(proxy, browser):
    browser.resize(*PHONE)
    browser.get(proxy.url)
    browser.one(f"{card(6)} .reason").click()
    soon(lambda: browser.text("h1").startswith("gpu_lost: "))
    browser.one("a[href='README.md#send-a-card-back']").click()
    becomes(lambda: browser.text(":target"), "Send a card back")
    assert "<pci address>" in browser.text("pre") and browser.fits_sideways()
    browser.one("nav a").click()
    becomes(lambda: browser.current_url, proxy.url)
    assert browser.get_log("browser") == []


def test_history_on_a_phone(proxy, browser):
    event = proxy.status["history"][0] | {"time": "2031-03-04T20:15:00Z", "detail": "x" * 300}
    proxy.status |= {"time": "2031-03-04T22:20:00Z", "history": [event], "history_cut_short": False}
    browser.resize(*PHONE)
    browser.get(proxy.url)
    assert browser.text("#history .when") == "Mar 5, 05:15:00 GMT+9 (2h5m ago)"
    assert browser.fits_sideways() and browser.one("#history .detail").size["width"] > 300
    assert "Cut short" not in browser.text("#history")
    for change in ({"history_cut_short": True}, {"history_cut_short": False, "history": [event] * 51}):
        proxy.status |= change
        browser.update()
        assert "Cut short" in browser.text("#history")
    assert len(browser.texts("#history .event")) == page.SHOWN_EVENTS
    assert "Cut short" not in browser.text("#recent-xids")
    proxy.status["gpus"][0]["xids"] = proxy.status["gpus"][6]["xids"]
    browser.update()
    assert "Cut short" in browser.text("#recent-xids")
