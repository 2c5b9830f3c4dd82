"""Enough of the Hugging Face Hub's upload API to receive a model, on loopback."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def local_hub():
    """Gives the server's address, and the files committed to it by name."""
    files = {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/api/repos/create":
                request = json.loads(body)
                reply = {"url": f"{address}/{request['organization']}/{request['name']}"}
            elif "/preupload/" in self.path:
                paths = [each["path"] for each in json.loads(body)["files"]]
                reply = {"files": [{"path": path, "uploadMode": "regular", "shouldIgnore": False} for path in paths]}
            elif "/commit/" in self.path:
                entries = [entry["value"] for entry in map(json.loads, body.splitlines()) if entry["key"] == "file"]
                files.update({entry["path"]: base64.b64decode(entry["content"]) for entry in entries})
                reply = {"commitUrl": f"{address}/team/tuned/commit/{'0' * 40}", "commitOid": "0" * 40}
            else:
                reply = {}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield address, files
        server.shutdown()
