"""Drives headless Chromium over its debugging pipe, which needs no driver and no port."""

import base64
import json
import os
import select
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --remote-debugging-pipe"
)
_PATIENCE = 90


@dataclass
class Visit:
    requests: list[str]
    """Every URL asked for, but the page's own and data: ones."""
    messages: list[str]
    """From the console, errors and blocked loads included."""


class Browser:
    def __init__(self, commands, replies):
        self.commands, self.replies, self.buffer, self.events, self.session = commands, replies, b"", [], {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log", "Runtime"):
            self.call(f"{domain}.enable")

    def receive(self):
        while b"\0" not in self.buffer:
            assert select.select([self.replies], [], [], _PATIENCE)[0], "Chromium does not answer"
            more = os.read(self.replies, 1 << 20)
            assert more, "Chromium has exited"
            self.buffer += more
        message, self.buffer = self.buffer.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def call(self, method, **params):
        os.write(
            self.commands,
            json.dumps({"id": 1, "method": method, "params": params, **self.session}).encode() + b"\0",
        )
        while "id" not in (reply := self.receive()):
            pass
        return reply["result"]

    def evaluate(self, expression):
        return self.call("Runtime.evaluate", expression=expression, returnByValue=True)["result"]["value"]

    def visit(self, path, width):
        self.call(
            "Emulation.setDeviceMetricsOverride", width=width, height=800, deviceScaleFactor=1, mobile=False
        )
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.seen("Page.loadEventFired"):
            self.receive()
        self.evaluate("0")  # whatever was sent before this has arrived
        urls = [each["request"]["url"] for each in self.seen("Network.requestWillBeSent")]
        assert path.as_uri() in urls
        messages = self.seen("Log.entryAdded", "Runtime.exceptionThrown", "Runtime.consoleAPICalled")
        return Visit([url for url in urls if url != path.as_uri() and not url.startswith("data:")], messages)

    def seen(self, *methods):
        return [each["params"] for each in self.events if each.get("method") in methods]

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot", captureBeyondViewport=True)["data"])


@contextmanager
def open_browser(folder):
    (their_in, commands), (replies, their_out) = os.pipe(), os.pipe()
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    # Chromium reads descriptor 3 and writes descriptor 4.
    launch = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", CHROMIUM, *_FLAGS.split()]
    process = subprocess.Popen(
        [*launch, *as_root, f"--user-data-dir={folder}"], stdin=their_in, stdout=their_out
    )
    os.close(their_in)
    os.close(their_out)
    try:
        yield Browser(commands, replies)
    finally:
        process.terminate()
        process.wait()
        os.close(commands)
        os.close(replies)
