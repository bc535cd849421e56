"""A Hugging Face hub on loopback, with a storage host for the weights and faults to order."""

import hashlib
import json
import threading
from collections import defaultdict
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

NAME = "acme/tiny"


def etag_of(body):
    return hashlib.sha256(body).hexdigest()


@dataclass
class Request:
    host: str  # "hub" or "storage"
    method: str
    name: str
    offset: int
    authorization: str | None


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, headers=None, body=b"", sent=None):
        """With `sent`, the connection ends after that many bytes. A header of None is left out."""
        headers = {"Content-Length": len(body), **(headers or {})}
        self.send_response(status)
        for key, value in (headers | self.hub.forced_headers).items():
            if value is not None:
                self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])
        self.close_connection = sent is not None

    def send_file(self, body, headers=None, sent=None):
        headers = {"ETag": f'W/"{etag_of(body)}"', **(headers or {})}
        if self.offset:
            headers["Content-Range"] = f"bytes {self.offset}-{len(body) - 1}/{len(body)}"
        self.answer(206 if self.offset else 200, headers, body[self.offset :], sent)

    def send_or_fail(self, name, body, headers=None):
        faults = self.hub.faults[name]
        if self.command == "GET" and faults:
            faults.pop(0)(self, body)
        else:
            self.send_file(body, headers)

    def resolve(self, repo, revision, name):
        hub = self.hub
        commit = hub.refs.get(revision, revision)
        if repo != NAME:
            return self.answer(401)
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(403 if self.headers["Authorization"] else 401, {"X-Error-Code": "GatedRepo"})
        if commit not in hub.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if hub.is_mirror:
            body = hub.commits[commit].get(name)
            return self.answer(404) if body is None else self.send_file(body, {"X-Repo-Commit": commit})
        if name not in hub.commits[commit]:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body = hub.commits[commit][name]
        headers = {"X-Repo-Commit": commit, "X-Linked-Etag": f'"{etag_of(body)}"'}
        place = f"/files/{commit}/{quote(name, safe='')}"
        if name.endswith(".safetensors"):
            headers |= {"Location": hub.storage_url + place, "X-Linked-Size": len(body)}
            return self.answer(302, headers, b"Found")
        return self.answer(307, headers | {"Location": place}, b"Redirecting")

    def do_GET(self):
        self.hub = self.server.hub
        self.offset = int(self.headers.get("Range", "bytes=0-")[len("bytes=") : -1])
        parts = [unquote(part) for part in self.path.split("/")[1:]]
        self.hub.requests.append(
            Request(self.server.role, self.command, parts[-1], self.offset, self.headers["Authorization"])
        )
        if self.hub.outages:
            self.answer(self.hub.outages.pop(0), self.hub.outage_headers)
        elif parts[0] == "api":
            siblings = [{"rfilename": name} for name in self.hub.listed]
            self.answer(200 if siblings else 404, body=json.dumps({"siblings": siblings}).encode())
        elif parts[0] == "files":
            self.send_or_fail(parts[2], self.hub.commits[parts[1]][parts[2]], {"X-Repo-Commit": parts[1]})
        else:
            self.resolve("/".join(parts[:2]), parts[3], "/".join(parts[4:]))

    do_HEAD = do_GET


class Host(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, hub, role):
        super().__init__(("127.0.0.1", 0), Handler)
        self.hub, self.role = hub, role
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, *_):
        """Clients hang up on the faults."""


class MockHub:
    def __init__(self):
        self.commits, self.refs = {}, {}
        self.token = None  # makes the model gated
        self.is_mirror = False  # no redirects, and a bare 404
        self.requests = []
        self.outages = []  # statuses that answer the next requests
        self.outage_headers = {}
        self.listed = []  # the names in its list of files; without any it has no list
        self.forced_headers = {}
        self.faults = defaultdict(list)  # by file: functions of (handler, body) that answer its next GETs
        self.release = threading.Event()  # ends a stall
        self.hosts = [Host(self, "hub"), Host(self, "storage")]
        # huggingface_hub tells the storage from the hub by its name alone.
        self.url = f"http://127.0.0.1:{self.hosts[0].server_port}"
        self.storage_url = f"http://localhost:{self.hosts[1].server_port}"

    def publish(self, files, ref="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit], self.refs[ref] = files, commit
        return commit

    def storage_offsets(self, name):
        return [r.offset for r in self.requests if (r.host, r.method, r.name) == ("storage", "GET", name)]

    def close(self):
        self.release.set()
        for host in self.hosts:
            host.shutdown()
            host.server_close()


def cut_after(size):
    return lambda handler, body: handler.send_file(body, sent=size)


def stall_after(size):
    """Sends the rest once the hub's `release` is set."""

    def fault(handler, body):
        handler.send_file(body, sent=size)
        handler.hub.release.wait(60)
        handler.wfile.write(body[handler.offset + size :])

    return fault
