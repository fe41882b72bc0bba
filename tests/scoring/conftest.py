import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kleash.scoring import http


@pytest.fixture
def server(monkeypatch):
    """A real server on loopback. `answer` maps a request to a status and a body, or to None to stall."""
    monkeypatch.setattr(http, "RETRY_DELAYS", (0.0, 0.0))
    released = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            served.requests.append({**request, "key": self.headers.get("Authorization")})
            if (answer := served.answer(request)) is None:
                released.wait(10)
                return
            self.send_response(answer[0])
            self.end_headers()
            with suppress(ConnectionError):
                for character in json.dumps(answer[1]):
                    released.wait(served.drip)
                    self.wfile.write(character.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.requests, served.url = [], f"http://127.0.0.1:{served.server_port}/get_reward"
        served.drip = 0  # The seconds between bytes.
        served.answer = lambda request: (200, {"rewards": [len(query) for query in request["query"]]})
        threading.Thread(target=served.serve_forever, args=(0.01,)).start()
        yield served
        released.set()
        served.shutdown()
