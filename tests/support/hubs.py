"""Both hubs on loopback. The routes are those that huggingface_hub and modelscope_hub ask for in their source."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit


def _digest(path, kind="sha256"):
    return hashlib.new(kind, path.read_bytes()).hexdigest()


def _files(folder):
    return {str(path.relative_to(folder)): path for path in sorted(Path(folder).rglob("*")) if path.is_file()}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        url, hubs = urlsplit(self.path), self.server
        if hubs.is_down:
            return self.connection.close()
        if found := re.fullmatch(r"/(?:openapi/v1|api/v1|api)/models/([^/]+/[^/]+)(/tree/main)?", url.path):
            hub = "modelscope" if "/v1/" in url.path else "huggingface"
            if upload := hubs.uploads.get((hub, found[1])):
                described = {"id": found[1], "private": upload["private"]}
                tree = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in upload["files"]]
                return self._send(200, tree if found[2] else {**described, "success": True, "data": described})
        found = re.fullmatch(r"/api/v1/models/([^/]+/[^/]+)/repo/files", url.path)
        if found and (upload := hubs.uploads.get(("modelscope", found[1]))):
            files = [{"Path": path, "Type": "blob", "Size": len(content)} for path, content in upload["files"].items()]
            return self._send(200, {"Code": 200, "Success": True, "Data": {"Files": files}})
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        if found := re.fullmatch(r"/api/v1/(model|dataset)s/([^/]+/[^/]+)/repo(/files|/tree)?", url.path):
            return self._modelscope(*found.groups(), query)
        if found := re.fullmatch(r"/(datasets/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)", url.path):
            return self._huggingface("dataset" if found[1] else "model", found[2], unquote(found[3]), found[4])
        if found := re.fullmatch(r"/api/(model|dataset)s/([^/]+/[^/]+)(?:/(tree|revision)/([^/]+)(/.*)?)?", url.path):
            return self._huggingface_api(*found.groups())
        return self._send(404)

    do_HEAD = do_GET

    def do_POST(self):
        """Uploads. Every file goes inside its commit, or for ModelScope's large ones to `do_PUT` before that."""
        hubs, path = self.server, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if hubs.is_read_only:
            return self._send(403, {"error": "no permission", "Success": False, "Message": "no permission"})
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            is_private = asked.get("private") or asked.get("visibility") == "private"
            hubs.uploads.setdefault(("huggingface", name), {"private": is_private, "files": {}})
            return self._send(200, {"url": f"{hubs.url}/{name}"})
        if path == "/api/v1/models":
            asked = json.loads(body)
            upload = {"private": asked["Visibility"] == 1, "files": {}}
            hubs.uploads.setdefault(("modelscope", f"{asked['Path']}/{asked['Name']}"), upload)
        elif "/preupload/" in path:
            files = [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            return self._send(200, {"files": files})
        elif path.endswith("/objects/batch"):
            objects = [
                {**one, "actions": {"upload": {"href": f"{hubs.url}/blobs/{one['oid']}"}}}
                for one in json.loads(body)["objects"]
            ]
            return self._send(200, {"Code": 200, "Success": True, "Data": {"objects": objects}})
        elif found := re.fullmatch(r"/api/(v1/repos/)?models/([^/]+/[^/]+)/commit/\w+", path):
            files = hubs.uploads["modelscope" if found[1] else "huggingface", found[2]]["files"]
            lines = [] if found[1] else map(json.loads, body.splitlines())
            for change in json.loads(body)["actions"] if found[1] else [line["value"] for line in lines][1:]:
                if change.get("type") == "lfs" and change.get("action") != "delete":
                    files[change["path"]] = hubs.blobs[change["sha256"]]
                elif "content" in change and change.get("action") != "delete":
                    files[change["path"]] = base64.b64decode(change["content"])
                else:
                    del files[change["path"]]
            commit = {"commitUrl": f"{hubs.url}/{found[2]}/commit/{'0' * 40}", "commitOid": "0" * 40}
            return self._send(200, commit)
        return self._send(200, {"Code": 200, "Success": True, "Data": {}})

    def do_PUT(self):
        self.server.blobs[self.path.rpartition("/")[2]] = self.rfile.read(int(self.headers["Content-Length"]))
        self._send(200, {})

    def _send(self, status, body=b"", headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def _modelscope(self, kind, name, listing, query):
        folder = self.server.repositories.get(("modelscope", kind, name), {}).get(query["Revision"])
        if name in self.server.gated:
            return self._send(403, {"Success": False, "Message": "no permission"})
        if folder is None:
            return self._send(404, {"Success": False, "Message": "record not found"})
        if listing:
            files = [
                {"Path": path, "Type": "blob", "Size": file.stat().st_size, "Sha256": _digest(file)}
                for path, file in _files(folder).items()
            ]
            return self._send(200, {"Code": 200, "Success": True, "Data": {"Files": files}})
        self.server.sent.append(("modelscope", query["FilePath"]))
        return self._send(200, _files(folder)[query["FilePath"]].read_bytes())

    def _revision(self, kind, name, revision):
        """The folder and its commit, or None after an error has been sent."""
        revisions = self.server.repositories.get(("huggingface", kind, name), {})
        for key, folder in revisions.items() if name not in self.server.gated else ():
            if revision in (key, commit := hashlib.sha1(str(folder).encode()).hexdigest()):
                return folder, commit
        code = "GatedRepo" if name in self.server.gated else "RevisionNotFound" if revisions else "RepoNotFound"
        return self._send(404 if code == "RevisionNotFound" else 401, headers={"X-Error-Code": code})

    def _huggingface(self, kind, name, revision, path):
        if found := self._revision(kind, name, revision):
            if (file := _files(found[0]).get(path)) is None:
                return self._send(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": found[1]})
            self.server.sent += [("huggingface", path)] * (self.command == "GET")
            return self._send(200, file.read_bytes(), {"X-Repo-Commit": found[1], "ETag": f'"{_digest(file, "sha1")}"'})
        return None

    def _huggingface_api(self, kind, name, what, revision, below):
        if found := self._revision(kind, name, revision or "main"):
            files = _files(found[0])
            if what != "tree":
                return self._send(
                    200, {"id": name, "sha": found[1], "siblings": [{"rfilename": path} for path in files]}
                )
            if below:
                return self._send(404, headers={"X-Error-Code": "EntryNotFound"})
            tree = [
                {"type": "file", "path": p, "size": f.stat().st_size, "oid": _digest(f, "sha1")}
                for p, f in files.items()
            ]
            return self._send(200, tree)
        return None


class Hubs(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.clear()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def clear(self):
        self.repositories, self.gated, self.sent, self.is_down = {}, set(), [], False
        self.uploads, self.blobs, self.is_read_only = {}, {}, False

    def publish(self, hub, name, folder, revision=None, kind="model"):
        revision = revision or ("master" if hub == "modelscope" else "main")
        self.repositories.setdefault((hub, kind, name), {})[revision] = Path(folder).resolve()

    def environment(self, home):
        """Points both clients here and nowhere else, with empty caches, and without their patience."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": f"{home}/huggingface",
            "HF_HUB_CACHE": f"{home}/huggingface/hub",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "MODELSCOPE_ENDPOINT": self.url,
            "MODELSCOPE_CACHE": f"{home}/modelscope",
            "MODELSCOPE_HOME": f"{home}/modelscope",
            "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",  # Or it probes an address that the server names.
            "MODELSCOPE_REPO_TREE_PAGE_MAX_ATTEMPTS": "1",
            "NO_PROXY": "127.0.0.1,localhost",
        }
