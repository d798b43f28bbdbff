"""The HTTP client, for programs, workers and commands. Every request ends by its deadline."""

import io
import json
import os
import socket
import ssl
import threading
import time
import zlib
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any, NamedTuple, TypeGuard, TypeVar
from urllib.parse import urlsplit

from cubek.core.codec import Json
from cubek.core.errors import CubekError, InputError
from cubek.runtime.sources.service import tokens

T = TypeVar("T")

MOST_BYTES = 2**30  # of a table's JSON: about a million entries
_SILENCE_S = 30.0  # a long download may go on, but a dead connection should not use up its time
_CALL_S = 60.0
GZIP = 16 + zlib.MAX_WBITS


class UnavailableError(CubekError):
    """The service gave no usable answer. It may give one later."""


class RejectedError(InputError):
    """The service understood, and said no."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Stamp(NamedTuple):
    """The tag tells apart two tables of one number, as after a service's store is replaced."""

    version: int
    etag: str


class Download(NamedTuple):
    stamp: Stamp
    packed: bytes  # gzip


def is_service(source: object) -> TypeGuard[str]:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def unpack(packed: bytes) -> bytes:
    stream = zlib.decompressobj(GZIP)
    text = stream.decompress(packed, MOST_BYTES)
    if not stream.eof:
        raise ValueError(f"it is cut short, or is over {MOST_BYTES:,} bytes")
    return text


def _is_plain(text: str) -> bool:
    return text.isascii() and text.isprintable()


class _Timed(io.RawIOBase):
    """A socket's own timeout starts again with each byte, so a peer that drips would outlast it."""

    def __init__(self, stream: socket.socket, deadline: float) -> None:
        self._stream, self._deadline = stream, deadline

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if (left_s := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        self._stream.settimeout(min(left_s, _SILENCE_S))
        return self._stream.recv_into(buffer)


class Service:
    """It follows no redirect and uses no proxy, so the token goes to the named host alone."""

    def __init__(self, url: str) -> None:
        # These errors leave the URL out, since it may hold a secret.
        try:
            parts = urlsplit(url)
            self._host, port = parts.hostname or "", parts.port
        except ValueError:
            raise InputError("the service's URL has a bad host or port") from None
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise InputError(
                "the service's URL takes no user, password or query; put the token in "
                "CUBEK_TOKEN, and give a version as version="
            )
        if not (is_service(url) and self._host and _is_plain(url)) or " " in url:
            raise InputError("the service's URL should read http://HOST:PORT, in ASCII")
        self._prefix = parts.path.rstrip("/")
        self.url = f"{parts.scheme}://{parts.netloc.lower()}{self._prefix}"
        self._tls = _tls_context() if parts.scheme == "https" else None
        self._port = (443 if self._tls else 80) if port is None else port
        self._token, self._is_own = tokens.from_environment(), False
        is_exposed = not (self._tls or tokens.is_loopback(self._host))
        if self._token and is_exposed and os.environ.get("CUBEK_ALLOW_HTTP") != "1":
            raise InputError(
                f"will not send CUBEK_TOKEN to {self.url}, since plain HTTP shows it to the "
                "network; use https://, or set CUBEK_ALLOW_HTTP=1 on a network that you trust"
            )

    def table(self, version: int | None, held: Stamp | None, limit_s: float) -> Download | None:
        """That version, or the service's current one. None if it is the one `held`."""
        route = "/v1/table" if version is None else f"/v1/table?version={version}"
        headers = {"Accept-Encoding": "gzip"}
        if held and held.etag:
            headers["If-None-Match"] = held.etag
        deadline = time.monotonic() + limit_s
        answer, body = self._exchange("GET", route, headers, None, limit_s)
        number = answer.getheader("Cubek-Table-Version", "")
        if answer.status == HTTPStatus.NOT_MODIFIED and held:
            if number in ("", str(held.version)):
                return None
            return self.table(version, None, max(deadline - time.monotonic(), 0.001))
        # A proxy with nothing behind it says 404 too, but not in the service's form.
        if answer.status == HTTPStatus.NOT_FOUND and version and self._detail(answer, body):
            raise RejectedError(f"{self.url} has no table of version {version}", answer.status)
        if answer.status != HTTPStatus.OK:
            raise self._failure(answer, body, is_final=answer.status in (401, 403))
        if not (number.isdecimal() and len(number) < 20 and int(number) > 0):
            raise UnavailableError(f"{self.url} answered with no table version")
        if version not in (None, int(number)):
            raise UnavailableError(f"{self.url} sent version {number} for version {version}")
        if not _is_packed(answer):
            body = zlib.compress(body, 1, GZIP)
        etag = answer.getheader("ETag", "")
        return Download(Stamp(int(number), etag if _is_plain(etag) else ""), body)

    def call(self, method: str, route: str, body: Json | None = None) -> Any:
        """The answer from a route under /v1."""
        sent = body and json.dumps(body, separators=(",", ":")).encode()
        headers = {"Content-Type": "application/json"}
        answer, text = self._exchange(method, f"/v1/{route}", headers, sent or None, _CALL_S)
        if answer.status not in (HTTPStatus.OK, HTTPStatus.NO_CONTENT):
            is_final = answer.status < 500 and answer.status not in (408, 429)
            raise self._failure(answer, text, is_final=is_final)
        try:
            return json.loads(text or "null")
        except (ValueError, RecursionError):
            message = f"{self.url} did not answer as cubek-tune would; check the URL"
            raise RejectedError(message, answer.status) from None

    def within(self, limit_s: float, request: Callable[[], T]) -> T:
        """For a caller who waits: looking a host's name up heeds no timeout."""
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(request())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, name="cubek-request", daemon=True).start()
        try:
            return outcome.result(limit_s)
        except TimeoutError:
            raise UnavailableError(f"{self.url} did not answer within {limit_s:g} s") from None

    def _exchange(
        self, method: str, route: str, headers: dict[str, str], sent: bytes | None, limit_s: float
    ) -> tuple[HTTPResponse, bytes]:
        deadline = time.monotonic() + limit_s
        try:
            with self._connect(min(limit_s, _SILENCE_S)) as stream:
                if token := self._token_for(stream.getpeername()[:2]):
                    headers = headers | {"Authorization": f"Bearer {token}"}
                link = HTTPConnection(self._host, self._port)
                link.sock, link.default_port = stream, 443 if self._tls else 80
                link.request(method, self._prefix + route, sent, headers)
                timed: Any = _Timed(stream, deadline)
                with HTTPResponse(timed, method=method) as answer:
                    answer.begin()
                    return answer, _body(answer)
        except TimeoutError:
            raise UnavailableError(f"{self.url} did not answer in time") from None
        except ssl.SSLCertVerificationError as error:
            raise UnavailableError(
                f"cannot trust the certificate of {self.url} ({error.verify_message}; "
                "CUBEK_CA_FILE names a private authority)"
            ) from None
        except (OSError, HTTPException, ValueError) as error:
            reason = self._quoted(str(getattr(error, "strerror", None) or error))
            raise UnavailableError(f"cannot reach {self.url} ({reason})") from None

    def _connect(self, timeout_s: float) -> socket.socket:
        # `serve` takes 127.0.0.1. A resolver would try ::1 first, where any user may be listening.
        host = "127.0.0.1" if self._host == "localhost" else self._host
        try:
            stream = socket.create_connection((host, self._port), timeout_s)
        except ConnectionRefusedError:
            if host == self._host:
                raise
            stream = socket.create_connection(("::1", self._port), timeout_s)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a body follows its headers
        return self._tls.wrap_socket(stream, server_hostname=self._host) if self._tls else stream

    def _token_for(self, peer: tokens.Address) -> str:
        """By the address that answered, since a name may have several listeners."""
        if self._token and not self._is_own:
            return self._token
        if token := tokens.private_for(peer):
            self._is_own, self._token = True, token
        elif self._is_own:
            raise ConnectionError("your service no longer listens there")
        return token

    def _failure(self, answer: HTTPResponse, body: bytes, *, is_final: bool) -> CubekError:
        status, detail = answer.status, self._detail(answer, body)
        if status == HTTPStatus.UNAUTHORIZED:
            fault = (
                "refuses the token; check CUBEK_TOKEN" if self._token else "needs CUBEK_TOKEN set"
            )
            return RejectedError(f"{self.url} {fault}", status)
        if location := answer.getheader("Location"):
            detail = f"a redirect to {self._quoted(location)}, which is not followed"
        message = f"{self.url} answered {status}" + f" ({detail})" * bool(detail)
        return RejectedError(message, status) if is_final else UnavailableError(message)

    def _detail(self, answer: HTTPResponse, body: bytes) -> str:
        with suppress(ValueError, TypeError, KeyError, RecursionError, zlib.error):
            text = unpack(body) if _is_packed(answer) else body
            return self._quoted(str(json.loads(text)["detail"]))
        return ""

    def _quoted(self, text: str) -> str:
        """A peer's words, fit for a log. It may have echoed the request."""
        text = text.replace(self._token, "<token>") if self._token else text
        return "".join(filter(str.isprintable, text[:300]))


def _tls_context() -> ssl.SSLContext:
    authority = os.environ.get("CUBEK_CA_FILE") or None
    try:
        return ssl.create_default_context(cafile=authority)
    except OSError as error:
        raise InputError(f"CUBEK_CA_FILE, {authority}, is no PEM certificate ({error})") from None


def _is_packed(answer: HTTPResponse) -> bool:
    return answer.getheader("Content-Encoding", "").lower() == "gzip"


def _body(answer: HTTPResponse) -> bytes:
    body = io.BytesIO()
    while part := answer.read(2**20):
        body.write(part)
        if body.tell() > MOST_BYTES:
            raise ValueError(f"its answer is over {MOST_BYTES:,} bytes")
    if answer.length:
        raise ValueError("its answer was cut short")
    return body.getvalue()
