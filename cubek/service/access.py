"""Who may do what, and how much they may send. It is settled before any route runs."""

import base64
import binascii
import hmac
from collections.abc import Mapping
from contextlib import suppress
from enum import IntEnum

from fastapi import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cubek.core.errors import InputError
from cubek.runtime.sources.service.tokens import from_environment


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
_MAX_BODY_BYTES = 2**20


def read_tokens() -> Tokens:
    tokens = {role: token for role, name in VARIABLES.items() if (token := from_environment(name))}
    if len(set(tokens.values())) < len(tokens):
        raise InputError(f"two of {', '.join(VARIABLES.values())} are the same; give each its own")
    return tokens


def _offered(authorization: bytes, method: str) -> bytes:
    scheme, _, credentials = authorization.strip().partition(b" ")
    # A browser sends a password unasked, also for another site's form, so it can only read.
    if scheme.lower() == b"basic" and method in _READS:
        with suppress(binascii.Error):
            return base64.b64decode(credentials).partition(b":")[2]
    return credentials.strip() if scheme.lower() == b"bearer" else b""


def _admit(tokens: Tokens, method: str, path: str, headers: Mapping[bytes, bytes]) -> None:
    offered = _offered(headers.get(b"authorization", b""), method)
    roles = [role for role, token in tokens.items() if hmac.compare_digest(token.encode(), offered)]
    if not roles:
        scheme = "Basic" if b"text/html" in headers.get(b"accept", b"") else "Bearer"
        reason = "the token is missing or wrong; send `Authorization: Bearer $CUBEK_TOKEN`"
        raise HTTPException(401, reason, {"WWW-Authenticate": f'{scheme} realm="cubek-tune"'})
    needed = Role.READ if method in _READS else _POSTS.get(path, Role.WRITE)
    if roles[0] < needed:
        reason = f"a {roles[0].name.lower()} token cannot do this; use the {VARIABLES[needed]}"
        raise HTTPException(403, reason)


def _limit_body(size: int) -> None:
    if size > _MAX_BODY_BYTES:
        limit = f"the limit on body size is {_MAX_BODY_BYTES:,} bytes"
        raise HTTPException(413, f"{limit}; send fewer problems at a time")


def gate(app: ASGIApp, tokens: Tokens) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers, size = dict(scope["headers"]), 0

        async def receive_counting() -> Message:
            nonlocal size
            message = await receive()
            _limit_body(size := size + len(message.get("body", b"")))
            return message

        try:
            if scope["path"] != "/healthz":
                _admit(tokens, scope["method"], scope["path"], headers)
            _limit_body(int(headers.get(b"content-length", 0)))
        except HTTPException as error:
            refusal = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
            return await refusal(scope, receive, send)
        # Every body is JSON, whatever `curl -d` calls it.
        scope["headers"] = list((headers | {b"content-type": b"application/json"}).items())
        await app(scope, receive_counting, send)

    return guarded
