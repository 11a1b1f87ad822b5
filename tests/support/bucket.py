"""gcp-storage-emulator, with what TensorStore needs besides: generations, preconditions and concurrent requests."""

import io
import logging
import re
import threading
from functools import partial
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlparse

from gcp_storage_emulator.handlers import buckets, objects
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage

from tests.support.clouds import SOCKET, URL

NAME = "bucket"


class Bucket(Storage):
    """`intercept(method, name)` may wait, and may return a status with which to refuse the request."""

    def __init__(self):
        super().__init__(use_memory_fs=True)
        self.lock, self.intercept = threading.Lock(), None
        buckets.create_bucket(NAME, self)
        logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)
        self._server = _Server(None, partial(_Handler, self), bind_and_activate=False)
        self._server.socket.close()
        self._server.socket, self._server.server_address = SOCKET, SOCKET.getsockname()
        SOCKET.listen(256)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def names(self, prefix):
        with self.lock:
            return {name.removeprefix(prefix) for name in self.objects.get(NAME, {}) if name.startswith(prefix)}

    def read(self, name):
        return self.get_file(NAME, name)

    def write(self, name, contents):
        resource = objects._make_object_resource(URL, NAME, name, "application/octet-stream", str(len(contents)))
        self.create_file(NAME, name, contents, objects._checksums(contents, resource))
        return resource

    def put_folder(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.write(prefix + path.relative_to(folder).as_posix(), path.read_bytes())
        return f"gs://{NAME}/{prefix.rstrip('/')}"

    def generation(self, name):
        return self.objects.get(NAME, {}).get(name, {}).get("generation", "0")

    def _write_config_to_file(self):
        """The emulator would serialise all its metadata after each write."""


class _Server(ThreadingHTTPServer):
    def handle_error(self, *_):
        """Clients are killed in the middle of their requests."""


class _Handler(RequestHandler):
    def _serve(self):
        url = urlparse(self.path)
        query, in_path = dict(parse_qsl(url.query)), re.search(r"/o/([^/]+)$", url.path)
        self._name = query.get("name") or (unquote(in_path[1]) if in_path else "")
        size = int(self.headers.get("Content-Length") or 0)
        if len(body := self.rfile.read(size)) < size:
            return None
        self.rfile = io.BytesIO(body)
        if (intercept := self.storage.intercept) and (status := intercept(self.command, self._name)):
            return self._reply(status)
        with self.storage.lock:
            generation = self.storage.generation(self._name)
            if query.get("ifGenerationMatch", generation) != generation:
                return self._reply(404 if generation == "0" and self.command != "POST" else 412)
            if query.get("ifGenerationNotMatch") == generation != "0":
                return self._reply(304)
            return getattr(super(), f"do_{self.command}")()

    do_GET = do_POST = do_PUT = do_DELETE = _serve

    def _reply(self, status):
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def end_headers(self):
        if (generation := self.storage.generation(self._name)) != "0":
            self.send_header("x-goog-generation", generation)
        super().end_headers()
