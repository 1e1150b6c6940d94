"""The playground's HTTP server. It answers only this machine, and only its own page."""

from __future__ import annotations

import json
import re
import secrets
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from rivloom.errors import Error
from rivloom.output.templating import render
from rivloom.output.units import byte_text
from rivloom.playground.jobs import Limits, answer
from rivloom.playground.request import PRECISIONS, parse_request
from rivloom.playground.uploads import Uploads
from rivloom.targets import DEFAULT_TARGET, built_in_targets

LONGEST_REQUEST, LARGEST_UPLOAD = 1 << 20, 1 << 29
_JOBS_AT_ONCE, _REPORTS_KEPT = 2, 8
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?", re.IGNORECASE)
"""Any port, since the visitor may come through an SSH tunnel."""
_POLICY = (
    "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_REPORT_POLICY = "sandbox; frame-ancestors 'none'"
_HTML, _JSON, _BYTES = "text/html", "application/json", "application/octet-stream"
_FILES = files("rivloom.playground")


class _RefusalError(Error):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class Playground(ThreadingHTTPServer):
    def __init__(self, port: int, limits: Limits, uploads: Path) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise Error(
                f"cannot listen on port {port}: {error.strerror}. Give another --port."
            ) from None
        self.limits, self.uploads = limits, Uploads(uploads)
        self.reports: dict[str, str] = {}
        self._turns, self._lock = threading.Semaphore(_JOBS_AT_ONCE), threading.Lock()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}/"

    def compile(self, content: bytes) -> dict[str, Any]:
        request = parse_request(content)
        with self._turns:
            result = answer(
                request, self.uploads.path_of(request.model) if request.model else None, self.limits
            )
        if "report" in result:
            with self._lock:
                self.reports[path := f"/reports/{secrets.token_hex(16)}"] = result["report"]
                self.reports = dict([*self.reports.items()][-_REPORTS_KEPT:])
            result["report"] = path
        return result

    def upload(self, name: str, content: bytes) -> dict[str, Any]:
        with self._lock:
            return {"model": self.uploads.add(name, content)}


def _page() -> str:
    texts = sorted((_FILES / "examples").iterdir(), key=lambda file: file.name)
    examples = [file.read_text("utf-8") for file in texts]
    return render(
        "index.html",
        package="rivloom.playground",
        examples={text.partition("\n")[0].strip("# ."): text for text in examples},
        targets=sorted(built_in_targets(), key=lambda name: name != DEFAULT_TARGET),
        precisions=PRECISIONS,
    )


class _Handler(BaseHTTPRequestHandler):
    server: Playground
    timeout = 60

    def do_GET(self) -> None:
        self._respond()

    def do_POST(self) -> None:
        self._respond()

    def log_message(self, format: str, *arguments: object) -> None:
        """The page shows all that goes wrong."""

    def _respond(self) -> None:
        status, path = HTTPStatus.OK, urlsplit(self.path).path
        try:
            self._require_own_page()
            kind, text = (
                self._get(path) if self.command == "GET" else (_JSON, json.dumps(self._post(path)))
            )
        except (Error, OSError) as error:
            status = getattr(error, "status", HTTPStatus.BAD_REQUEST)
            kind, text = _JSON, json.dumps({"error": str(error)})
        content = text.encode()
        headers = {
            "Content-Type": f"{kind}; charset=utf-8",
            "Content-Length": str(len(content)),
            "Content-Security-Policy": _REPORT_POLICY if path.startswith("/reports/") else _POLICY,
            "X-Content-Type-Options": "nosniff",
            "Cache-Control": "no-store",
        }
        with suppress(ConnectionError):  # the visitor has left
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content)

    def _require_own_page(self) -> None:
        """Another site can reach this port from a browser: by a name of its own that resolves to
        this machine, which shows in Host, or by this address, which shows in Origin."""
        host = ", ".join(self.headers.get_all("Host", []))
        origins = self.headers.get_all("Origin", [])
        if not _OWN_HOST.fullmatch(host) or any(each != f"http://{host}" for each in origins):
            raise _RefusalError(
                HTTPStatus.FORBIDDEN, f"the playground answers only at {self.server.url}"
            )

    def _get(self, path: str) -> tuple[str, str]:
        if path == "/":
            return _HTML, _page()
        if path == "/playground.js":
            return "text/javascript", (_FILES / "static/playground.js").read_text("utf-8")
        if path == "/playground.css":
            sheets = (
                files("rivloom.output") / "templates/page.css",
                _FILES / "static/playground.css",
            )
            return "text/css", "".join(sheet.read_text("utf-8") for sheet in sheets)
        if report := self.server.reports.get(path):
            return _HTML, report
        raise _RefusalError(
            HTTPStatus.NOT_FOUND, "there is no such page. For a report, compile again."
        )

    def _post(self, path: str) -> dict[str, Any]:
        if path == "/compile":
            return self.server.compile(self._body(_JSON, LONGEST_REQUEST))
        if path.startswith("/models/"):
            return self.server.upload(unquote(path), self._body(_BYTES, LARGEST_UPLOAD))
        raise _RefusalError(HTTPStatus.NOT_FOUND, "there is no such action")

    def _body(self, kind: str, limit: int) -> bytes:
        """A form cannot send these types, and a script of another site must ask first."""
        length = self.headers.get("Content-Length", "")
        if self.headers.get_content_type() != kind or not re.fullmatch("[0-9]{1,18}", length):
            raise _RefusalError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, f"send {kind}, with its length")
        if int(length) > limit:
            raise _RefusalError(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the limit is {byte_text(limit)}"
            )
        if len(content := self.rfile.read(int(length))) < int(length):
            raise Error("the request was cut short")
        return content
