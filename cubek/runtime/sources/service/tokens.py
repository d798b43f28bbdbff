"""The tokens that a service asks for: from the environment, or private to this user.

`serve` keeps a lock on a file that is named for its address, and the system frees that lock
however it ends. So the private token never goes to a program that has taken the port since.
"""

import fcntl
import ipaddress
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import platformdirs

from cubek.core.errors import InputError

Address = tuple[str, int]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def from_environment(variable: str = "CUBEK_TOKEN") -> str:
    token = os.environ.get(variable, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InputError(f"{variable} must be printable ASCII, on one line")
    return token


def private_file() -> Path:
    return platformdirs.user_state_path("cubek") / "token"


def _claim_file(address: Address) -> Path:
    # With the machine's name, since several may share a home folder and each has a loopback.
    return private_file().with_name(f"{socket.gethostname()}-{address[0]}-{address[1]}.serving")


@contextmanager
def _opened(path: Path, mode: str) -> Iterator[IO[str]]:
    def opener(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)

    with open(path, mode, encoding="ascii", opener=opener) as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.geteuid() or status.st_mode & 0o077:
            raise PermissionError(f"{path} is open to other users")
        yield file


def make_private() -> str:
    """This user's token, which is made at the first call."""
    try:
        private_file().parent.mkdir(0o700, parents=True, exist_ok=True)
        with _opened(private_file(), "a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # two services may start together
            file.seek(0)
            if not (token := file.read().strip()):
                file.write(token := secrets.token_urlsafe(32))
            return token
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot keep a token in {private_file()} ({error}); delete that file to have a new "
            "one made, or set CUBEK_TOKEN"
        ) from None


@contextmanager
def claiming(address: Address) -> Iterator[None]:
    """Meanwhile, this user's clients send the private token to that address."""
    with _opened(path := _claim_file(address), "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def private_for(address: Address) -> str:
    """The private token if this user's own service listens there now, and otherwise nothing."""
    with suppress(OSError), _opened(_claim_file(address), "r") as claim:
        try:
            fcntl.flock(claim, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            with _opened(private_file(), "r") as file:
                return file.read().strip()
    return ""
