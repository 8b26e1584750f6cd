"""A site to visit, and what a user does on its page."""

import threading
import time

import uvicorn
from playwright.sync_api import expect

HTML = """<img src=x onerror="window.hacked=1"><b>a/b?c#d%2F</b> &amp; '</script>"""


class Site:
    """An ASGI app on a free loopback port, which it keeps if it is stopped and started again."""

    def __init__(self, app):
        self._app, self._port = app, 0

    def start(self):
        server = self._server = uvicorn.Server(
            uvicorn.Config(self._app, port=self._port, log_config=None)
        )
        self._thread = threading.Thread(target=server.run)
        self._thread.start()
        while not server.started:
            assert self._thread.is_alive()
            time.sleep(0.01)
        self._port = server.servers[0].sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"

    def stop(self):
        self._server.should_exit = True
        self._thread.join()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()


def box(page):
    return page.get_by_label("Message", exact=True)


def click(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def create(page, button, name):
    click(page, button)
    page.get_by_role("dialog").get_by_label("Name").fill(name)
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_be_hidden()
    expect(page.locator("#title")).to_have_text(name)


def send(page, text, max_tokens=12):
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill(str(max_tokens))
    box(page).fill(text)
    click(page, "Send")


def say(page, text, turn):
    send(page, text)
    expect(page.get_by_text(f"turn {turn}", exact=True)).to_be_visible()


def outline(page):
    rows = page.get_by_role("treeitem").all()
    return [(row.get_attribute("title"), int(row.get_attribute("aria-level"))) for row in rows]
