"""As much of the Hugging Face Hub as a push needs, on loopback."""

import base64
import json
import threading
from contextlib import contextmanager

from flask import Flask, request
from werkzeug.serving import make_server

TOKEN = "a-token-for-the-mock"


@contextmanager
def mock_hub():
    """Yields its URL, and its repositories by name: whether each is `private`, and its `files`."""
    app, repositories = Flask(__name__), {}

    @app.before_request
    def authorize():
        is_known = request.headers.get("Authorization") == f"Bearer {TOKEN}"
        return None if is_known else ({"error": "Invalid credentials"}, 401)

    @app.post("/api/repos/create")
    def create():
        asked = request.json
        name = f"{asked.get('organization') or 'me'}/{asked['name']}"
        status = 409 if name in repositories else 200
        private = asked.get("private") or asked.get("visibility") == "private"
        repositories.setdefault(name, {"private": private, "files": {}})
        return {"url": request.host_url + name}, status

    @app.post("/api/validate-yaml")
    def validate():
        return {}

    @app.get("/api/models/<owner>/<name>/tree/main")
    def tree(owner, name):
        files = repositories[f"{owner}/{name}"]["files"]
        return [{"type": "file", "path": path, "size": len(data), "oid": "0"} for path, data in files.items()]

    @app.post("/api/models/<owner>/<name>/preupload/main")
    def preupload(owner, name):
        mode = {"uploadMode": "regular", "shouldIgnore": False}
        return {"files": [{"path": file["path"], **mode} for file in request.json["files"]]}

    @app.post("/api/models/<owner>/<name>/commit/main")
    def commit(owner, name):
        files = repositories[f"{owner}/{name}"]["files"]
        for line in map(json.loads, request.get_data().splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        return {"commitUrl": f"{request.host_url}{owner}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}

    server = make_server("127.0.0.1", 0, app)
    thread = threading.Thread(target=server.serve_forever, args=[0.01])
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.port}", repositories
    finally:
        server.shutdown()
        thread.join()
        server.server_close()
