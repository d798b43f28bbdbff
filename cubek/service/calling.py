"""Calling the service, for a worker or a command."""

from typing import Any
from urllib.parse import urlsplit

import httpx
from pydantic import BaseModel

from cubek.core.errors import CubekError, InputError
from cubek.service.access import is_loopback, read_token
from cubek.service.limits import RefusedError

_TIMEOUT = httpx.Timeout(60, connect=5)


class UnreachableError(CubekError):
    """The service may yet come back."""


class Service:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
            httpx.URL(url)
        except (ValueError, httpx.InvalidURL):
            usable = False
        if not usable or parts.username is not None:
            raise InputError(
                "--server must read http://HOST:PORT or https://HOST; the token goes in CUBEK_TOKEN"
            )
        token, self.url = read_token("CUBEK_TOKEN"), url.rstrip("/")
        self._client = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=_TIMEOUT,
            trust_env=not is_loopback(parts.hostname or ""),  # no proxy can reach our loopback
        )

    def call(self, method: str, path: str, body: BaseModel | None = None) -> Any:
        try:
            answer = self._client.request(method, f"v1/{path}", json=body and body.model_dump())
        except httpx.RequestError as error:
            raise UnreachableError(f"cannot reach {self.url}: {error}") from None
        if answer.is_server_error:
            raise UnreachableError(f"{self.url} answered {answer.status_code}")
        try:
            document = answer.json() if answer.content else None
            if answer.is_success:
                return document
            reason = f"{self.url} refused: {document['detail']}"  # type: ignore[index]
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{self.url} answered {answer.status_code}, and not as cubek-tune would; "
                "check --server"
            ) from None
        raise RefusedError(answer.status_code, reason)
