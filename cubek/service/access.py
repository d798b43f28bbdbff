"""Who may do what, and how much they may send. It is settled before any route runs."""

import base64
import binascii
import hmac
import json
from collections.abc import Mapping
from enum import IntEnum

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cubek.core.errors import InputError
from cubek.runtime.remote.tokens import from_environment
from cubek.service.limits import MAX_BODY_BYTES, RefusedError


class Role(IntEnum):
    READ = 1
    REPORT = 2
    WRITE = 3


VARIABLES = {
    Role.WRITE: "CUBEK_TOKEN",
    Role.REPORT: "CUBEK_REPORT_TOKEN",
    Role.READ: "CUBEK_READ_TOKEN",
}
Tokens = Mapping[Role, str]

_POSTS = {"/v1/lookup": Role.READ, "/v1/misses": Role.REPORT}
_READS = ("GET", "HEAD")
_TOO_LARGE = f"the limit on body size is {MAX_BODY_BYTES:,} bytes; send fewer problems at a time"


def read_tokens() -> Tokens:
    tokens = {role: token for role, name in VARIABLES.items() if (token := from_environment(name))}
    if len(set(tokens.values())) < len(tokens):
        raise InputError(f"two of {', '.join(VARIABLES.values())} are the same; give each its own")
    return tokens


def refusal(status: int, reason: str, headers: Mapping[str, str] | None = None) -> Response:
    # As ASCII, since a reason may quote text that has no UTF-8.
    return Response(json.dumps({"detail": reason}), status, headers, "application/json")


def _offered(authorization: bytes, method: str) -> bytes:
    scheme, _, credentials = authorization.strip().partition(b" ")
    if scheme.lower() == b"bearer":
        return credentials.strip()
    # A browser sends a password unasked, also for another site's form, so it can only read.
    if scheme.lower() == b"basic" and method in _READS:
        try:
            return base64.b64decode(credentials).partition(b":")[2]
        except binascii.Error:
            pass
    return b""


async def _read_body(receive: Receive) -> bytes:
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        if len(body) > MAX_BODY_BYTES:
            raise RefusedError(413, _TOO_LARGE)
        if not message.get("more_body"):
            return bytes(body)
    raise ClientDisconnect


class Gate:
    def __init__(self, app: ASGIApp, tokens: Tokens) -> None:
        self._app = app
        self._tokens = [(token.encode(), role) for role, token in tokens.items()]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/healthz":
            return await self._app(scope, receive, send)
        headers = dict(scope["headers"])
        try:
            self._admit(scope["method"], scope["path"], headers)
            if int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
                raise RefusedError(413, _TOO_LARGE)
            waiting = [{"type": "http.request", "body": await _read_body(receive)}]
        except ClientDisconnect:
            return None
        except RefusedError as error:
            scheme = "Basic" if b"text/html" in headers.get(b"accept", b"") else "Bearer"
            ask = {"WWW-Authenticate": f'{scheme} realm="cubek-tune"'}
            answer = refusal(error.status, str(error), ask if error.status == 401 else None)
            return await answer(scope, receive, send)

        async def replay() -> Message:
            return waiting.pop() if waiting else await receive()

        # Every body is JSON, whatever `curl -d` calls it.
        headers[b"content-type"] = b"application/json"
        scope["headers"] = list(headers.items())
        await self._app(scope, replay, send)

    def _admit(self, method: str, path: str, headers: Mapping[bytes, bytes]) -> None:
        offered = _offered(headers.get(b"authorization", b""), method)
        roles = [role for token, role in self._tokens if hmac.compare_digest(token, offered)]
        if not roles:
            raise RefusedError(
                401, "the token is missing or wrong; send `Authorization: Bearer $CUBEK_TOKEN`"
            )
        needed = Role.READ if method in _READS else _POSTS.get(path, Role.WRITE)
        if roles[0] < needed:
            raise RefusedError(
                403, f"a {roles[0].name.lower()} token cannot do this; use the {VARIABLES[needed]}"
            )
