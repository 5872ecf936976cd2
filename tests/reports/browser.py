"""Headless Chromium, driven over its debugging pipe, so that no port is opened."""

import base64
import json
import os
import select
import shutil
import subprocess

import numpy as np
import pytest

NAMES = ("chromium", "chromium-browser", "google-chrome")
PROGRAM = next(filter(None, map(shutil.which, NAMES)), None)
_FLAGS = """
    --headless --remote-debugging-pipe --disable-gpu --disable-dev-shm-usage --disable-quic
    --disable-sync --disable-back-forward-cache
    --no-first-run --disable-background-networking --disable-component-update --hide-scrollbars
"""
_PATIENCE_SECONDS = 180
_ELSEWHERE = "data:text/plain,elsewhere"
_KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27, " ": 32, "PageUp": 33, "PageDown": 34, "End": 35}
_KEY_CODES |= {"Home": 36, "ArrowLeft": 37, "ArrowUp": 38, "ArrowRight": 39, "ArrowDown": 40}
_MODIFIERS = {"Ctrl": 2, "Shift": 8}
_TYPED = {"Enter": "\r", " ": " "}

ROWS = """[...document.querySelectorAll("%s tr")].map(
    row => [...row.cells].map(cell => cell.innerText.trim()))"""
# Each visible text's colour beside each colour of the nearest painted thing behind it.
COLOURS = """[...document.querySelectorAll("body *")]
    .filter(e => e.checkVisibility() && e.firstChild?.nodeType === Node.TEXT_NODE)
    .flatMap(element => {
        let behind = element;
        while (getComputedStyle(behind).backgroundColor === "rgba(0, 0, 0, 0)")
            behind = behind.parentElement;
        const {backgroundColor, backgroundImage} = getComputedStyle(behind);
        return (backgroundColor + backgroundImage).match(/rgb.*?\\)/g).map(ground =>
            [getComputedStyle(element).color, ground]
                .map(colour => colour.match(/\\d+/g).slice(0, 3).map(Number)));
    })"""


class Browser:
    def __init__(self, profile):
        flags = [*_FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]
        if os.geteuid() == 0:
            flags.append("--no-sandbox")  # it does not start as root otherwise
        # Chromium reads commands from descriptor 3 and answers on 4.
        shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null', "sh"]
        self._process = subprocess.Popen(
            [*shell, PROGRAM, *flags, f"--user-data-dir={profile}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self._unread, self._sent, self._session, self._events = b"", 0, {}, []
        tab = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", **tab, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.send(f"{domain}.enable")
        self.send("Emulation.setFocusEmulationEnabled", enabled=True)

    def close(self):
        with self._process:
            self._session = {}
            self.send("Browser.close")

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], _PATIENCE_SECONDS)[0], "no answer"
            more = os.read(self._process.stdout.fileno(), 1 << 20)
            assert more, "the browser ended"
            self._unread += more
        text, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(text)
        if "method" in message:
            self._events.append(message)
        return message

    def send(self, method, **params):
        self._sent += 1
        command = {"id": self._sent, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        while (message := self._receive()).get("id") != self._sent:
            pass
        assert "error" not in message, message
        return message["result"]

    def events(self, *methods):
        """What has happened since the page was opened."""
        return [event["params"] for event in self._events if event["method"] in methods]

    def open(self, path, scheme="light", width=1400, height=900, scripts=True):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        preference = {"name": "prefers-color-scheme", "value": scheme}
        self.send("Emulation.setDeviceMetricsOverride", **size)
        self.send("Emulation.setEmulatedMedia", features=[preference])
        self.send("Emulation.setScriptExecutionDisabled", value=not scripts)
        self._events.clear()
        self._navigate("Page.navigate", url=path.as_uri())

    def _navigate(self, method, **params):
        seen = len(self._events)
        self.send(method, **params)
        # The load of an earlier page may still be on its way.
        for awaited in ("Page.frameNavigated", "Page.loadEventFired"):
            while awaited not in (methods := [event["method"] for event in self._events[seen:]]):
                self._receive()
            seen += methods.index(awaited)

    def run(self, code):
        answer = self.send(
            "Runtime.evaluate", expression=code, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        found = f"document.querySelectorAll({json.dumps(selector)})"
        return self.run(f"[...{found}].map(element => element.innerText)")

    def click(self, selector):
        """With the mouse, so that whatever covers the element gets the click instead."""
        x, y = self.run(f"""{{
            const element = document.querySelector({json.dumps(selector)});
            element.scrollIntoView({{block: "center"}});
            const box = element.getBoundingClientRect();
            [box.left + box.width / 2, box.top + box.height / 2];
        }}""")
        for kind in ("mousePressed", "mouseReleased"):
            self.send("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)
        self.run("new Promise(done => setTimeout(done))")

    def press(self, *keys):
        """Each in turn, as "Enter" or "Shift+Tab", through the browser's own handling of input."""
        for chord in keys:
            *held, key = chord.split("+")
            details = {
                "key": key,
                "windowsVirtualKeyCode": _KEY_CODES.get(key) or ord(key.upper()),
                "modifiers": sum(_MODIFIERS[name] for name in held),
                "text": _TYPED.get(key, ""),
            }
            for kind in ("keyDown", "keyUp"):
                self.send("Input.dispatchKeyEvent", type=kind, **details)
        self.run("new Promise(done => setTimeout(done))")

    def focused(self):
        """The label of what has the focus, or else its text."""
        return self.run("document.activeElement.ariaLabel ?? document.activeElement.innerText")

    def clipboard(self):
        """What Ctrl+V pastes into a field."""
        self.run("""{
            const field = document.createElement("textarea");
            (document.querySelector("dialog[open]") ?? document.body).append(field);
            field.focus();
        }""")
        self.press("Ctrl+v")
        return self.run("document.activeElement.value")

    def back(self):
        """Visit another page, and press Back."""
        self._navigate("Page.navigate", url=_ELSEWHERE)
        history = self.send("Page.getNavigationHistory")
        entry = history["entries"][history["currentIndex"] - 1]
        self._navigate("Page.navigateToHistoryEntry", entryId=entry["id"])

    def screenshot(self):
        return base64.b64decode(self.send("Page.captureScreenshot")["data"])


def luminance(colours):
    channels = np.divide(colours, 255)
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    return linear @ [0.2126, 0.7152, 0.0722]


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    if PROGRAM is None:
        pytest.skip("needs Chromium or Chrome")
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser, as_html, tmp_path):
    """Opens a report as the test's `as_html` writes it. It must fetch nothing and log nothing."""
    path = tmp_path / "report.html"

    def show(report, **options):
        path.write_text(as_html(report), "utf-8")
        browser.open(path, **options)
        return browser

    yield show
    fetched = {event["request"]["url"] for event in browser.events("Network.requestWillBeSent")}
    assert fetched - {_ELSEWHERE} == {path.as_uri()}
    assert browser.events("Runtime.exceptionThrown", "Log.entryAdded") == []
