"""A running `ppgn serve`, and a browser on its page."""

import shutil
import subprocess
from contextlib import contextmanager

import pytest
from helpers import PPGN
from playwright.sync_api import expect, sync_playwright

import ppgn

needs_browser = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")

TWO_FRAMES = "new Promise(resolve => requestAnimationFrame(() => requestAnimationFrame(resolve)))"
PHONE = {"width": 390, "height": 750, "has_touch": True, "is_mobile": True}


@contextmanager
def run_server(directory, *arguments, port=0):
    """Yields the URL. The server is killed, so no test can depend on a graceful shutdown."""
    command = [*PPGN, "serve", *map(str, arguments), "--port", str(port)]
    with subprocess.Popen(command, cwd=directory, stderr=subprocess.PIPE, text=True) as server:
        try:
            lines = []
            while not (line := server.stderr.readline()).startswith("serving on"):
                assert line, "".join(lines)
                lines.append(line)
            address = line.split()[-1]
            assert address.startswith("http://127.0.0.1:")
            yield address
        finally:
            server.kill()


@contextmanager
def launch_browser():
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield chromium
        chromium.close()


def open_page(chromium, address, width=1300, height=800, **options):
    """In a new browser context, which shares no storage with the others."""
    context = chromium.new_context(viewport={"width": width, "height": height}, **options)
    return open_window(context, address)


def open_window(context, address):
    """`page.errors` lists script errors and cross-origin requests."""
    page = context.new_page()
    page.errors, page.pending_requests = [], set()
    page.on("request", lambda request: page.pending_requests.add(request))
    for event in ("requestfinished", "requestfailed"):
        page.on(event, lambda request: page.pending_requests.discard(request))
    page.on("pageerror", lambda error: page.errors.append(error))
    page.on(
        "request",
        lambda request: (
            request.url.startswith((address, "blob:", "data:")) or page.errors.append(request.url)
        ),
    )
    page.goto(address)
    return wait_until_ready(page)


def close_pages(chromium):
    errors = [
        error for context in chromium.contexts for page in context.pages for error in page.errors
    ]
    for context in chromium.contexts:
        context.close()
    assert not errors


def wait_until_ready(page):
    expect(page.locator("body[data-ready]")).to_be_attached()
    return page


def wait_until_idle(page):
    expect(page.locator("#save-status")).to_contain_text("Labels are saved in")
    expect(page.locator("#label")).to_have_attribute("aria-busy", "false")
    page.evaluate(TWO_FRAMES)


def wait_until_prefetched(page):
    """Until no request is pending for 0.3 s. Playwright's "networkidle" fires only once a load."""
    idle_polls = 0
    for _ in range(600):
        page.wait_for_timeout(100)
        idle_polls = 0 if page.pending_requests else idle_polls + 1
        if idle_polls > 3:
            return
    raise TimeoutError(f"pending after 60 s: {page.pending_requests}")


def read_checked_boxes(page, path):
    """Each checked row's boxes, by image name and phrase."""
    wait_until_idle(page)
    rows = list(ppgn.Data(str(path))) if path.exists() else []
    rows = [row for row in rows if not row.model_labelled]
    boxes = {(row.image.name, row.fields["phrase"]): row.boxes for row in rows}
    assert len(boxes) == len(rows) and all(row.image.exists() for row in rows) and not page.errors
    return boxes


def drop_paths(page, *paths):
    """As from a file manager, so that a directory has entries."""
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    devtools = page.context.new_cdp_session(page)
    for event_type in ("dragEnter", "dragOver", "drop"):
        devtools.send(
            "Input.dispatchDragEvent", {"type": event_type, "x": 300, "y": 300, "data": data}
        )


def drag_finger(page, *points):
    devtools = page.context.new_cdp_session(page)
    for index, (x, y) in enumerate(points):
        event = {"type": "touchMove" if index else "touchStart", "touchPoints": [{"x": x, "y": y}]}
        devtools.send("Input.dispatchTouchEvent", event)
    devtools.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
