"""Opens a link that holds a key. On the browser's command line, any user of this machine could read it."""

import os
import secrets
import sys
import threading
import webbrowser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PATIENCE_SECONDS = 20


def open_privately(link: str) -> bool:
    """The browser is given an address on loopback, which leads to `link` once. Returns whether it came."""
    if sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))):
        return False  # Python would start a text browser.
    path = f"/{secrets.token_urlsafe(24)}"
    unused = threading.Lock()
    over = threading.Event()

    class Redirect(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if self.path != path or not unused.acquire(blocking=False):
                return self.send_error(404)
            self.send_response(303)
            self.send_header("Location", link)
            self.send_header("Content-Length", "0")
            self.end_headers()
            over.set()

        def log_message(self, *_: object) -> None:
            pass

    def launch(address: str) -> None:
        if not webbrowser.open(address):  # It may last as long as the browser does.
            over.set()

    with ThreadingHTTPServer(("127.0.0.1", 0), Redirect) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        threading.Thread(target=launch, args=[f"http://127.0.0.1:{server.server_port}{path}"], daemon=True).start()
        over.wait(PATIENCE_SECONDS)
        server.shutdown()
    return unused.locked()
