"""A stand-in for an OpenAI-compatible server, on loopback."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def replies_in(body):
    """The two replies of a request, in the order shown."""
    return re.findall(r"<reply(\S*) [AB]>\n(.*?)\n</reply\1 ", body["messages"][-1]["content"], re.DOTALL)


def saying(content, finish_reason="stop", **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish_reason}
    return 200, json.dumps({"choices": [choice]})


def by(worth):
    """An honest judge."""

    def answer(body):
        first, second = (worth(text) for _, text in replies_in(body))
        return saying("tie" if first == second else "A" if first > second else "B")

    return answer


def graded_in(body):
    """The reply and the criterion of a grader's request."""
    text = body["messages"][-1]["content"]
    found = re.search(r"<reply(\S*)>\n(.*?)\n</reply\1>\n\nCriterion: (.*)\n\n", text, re.DOTALL)
    return found and (found[2], found[3])


def grading(body):
    """A grader for which a reply meets a criterion if it holds its last word. As a judge, it likes length."""
    if not (asked := graded_in(body)):
        return by(len)(body)
    reply, criterion = asked
    return saying(f"Verdict: {'yes' if criterion.split()[-1].strip('.') in reply else 'no'}")


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append({**body, "path": self.path, "key": self.headers["Authorization"]})
        status, text = self.server.answer(body)
        with suppress(OSError):  # The client may have given up.
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving(answer):
    """`answer` takes a request's body, and gives a status and a text. It can be replaced as the test goes."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.answer, server.requests = answer, []
    server.spec = f"llm:mock@http://127.0.0.1:{server.server_port}/v1"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
