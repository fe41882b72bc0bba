"""The labelling page's server. It listens on loopback, and answers only its own page."""

import re
import socket
from importlib.resources import files
from typing import Any, get_args

from flask import Flask, Response, abort, jsonify, request
from werkzeug.exceptions import HTTPException
from werkzeug.serving import BaseWSGIServer, WSGIRequestHandler, make_server

from kleash.errors import InputError, KleashError
from kleash.labelling.blind import Choice
from kleash.labelling.session import Session

LOOPBACK = "127.0.0.1"
_USUAL_PORT = 8737
# Any port, since an SSH tunnel may have its own.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types rendered",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def _field(name: str) -> str:
    body = request.get_json()
    if not isinstance(body, dict) or not isinstance(body.get(name), str):
        abort(400, f'The request needs a text under "{name}".')
    return body[name]


def build_app(session: Session) -> Flask:
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = 4096

    @app.before_request
    def refuse_other_sites() -> None:
        # A site can point its own name at 127.0.0.1, and any site can post here.
        host = request.headers.get("Host", "")
        if not _OWN_HOST.fullmatch(host):
            abort(403, f"This page is served only at {LOOPBACK} and localhost.")
        if request.headers.get("Origin") not in (None, f"http://{host}"):
            abort(403, "The request came from another site.")

    @app.after_request
    def restrict(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    @app.errorhandler(HTTPException)
    def refused(error: HTTPException) -> tuple[Response, int]:
        return jsonify(error=error.description), error.code or 500

    @app.errorhandler(KleashError)
    def failed(error: KleashError) -> tuple[Response, int]:
        return jsonify(error=str(error)), 409 if isinstance(error, InputError) else 500

    @app.get("/")
    def page() -> Response:
        return app.send_static_file("label.html")

    @app.get("/static/report.css")
    def report_style() -> Response:
        return Response((files("kleash.reporting") / "templates/style.css").read_bytes(), mimetype="text/css")

    @app.post("/pair")
    def pair() -> dict[str, Any]:
        return session.current(_field("tab"))

    @app.post("/answer")
    def answer() -> dict[str, Any]:
        choice: Any = _field("choice")
        if choice not in get_args(Choice):
            abort(400, f"The choice must be one of {', '.join(get_args(Choice))}.")
        return session.answer(_field("tab"), _field("token"), choice)

    @app.post("/undo")
    def undo() -> dict[str, Any]:
        return session.undo(_field("tab"), _field("token") or None)

    return app


class _Quiet(WSGIRequestHandler):
    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """A line for each key press would bury the address."""


def _listen(port: int | None) -> socket.socket:
    try:
        # A usual port lets a page that is still open carry on after a restart.
        return socket.create_server((LOOPBACK, _USUAL_PORT if port is None else port))
    except OSError:
        if port is None:
            return _listen(0)
        raise InputError(
            f"--port {port} is in use or not allowed. Give another, or 0 for any that is free."
        ) from None


def open_server(session: Session, port: int | None) -> BaseWSGIServer:
    # Bound here, since Werkzeug would end the process on a busy port.
    with _listen(port) as bound:
        app = build_app(session)
        return make_server(LOOPBACK, 0, app, threaded=True, request_handler=_Quiet, fd=bound.fileno())
