"""A webhook on loopback, for apprise's `json://` URLs."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextmanager
def receiver():
    """Yield its `url`, the `messages` that it has taken, and the `status` to answer with.

    None never answers.
    """
    state, done = SimpleNamespace(messages=[], status=200), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if state.status is None:
                done.wait()
                return
            if state.status == 200:
                state.messages.append(f"{message['title']}\n{message['message']}")
            self.send_response(state.status)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"json://user:sesame@127.0.0.1:{server.server_port}/sesame"
        try:
            yield state
        finally:
            done.set()
            server.shutdown()
