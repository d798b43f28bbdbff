"""The `cubek-tune` command."""

import sys
from importlib import import_module

from cubek.cli import app

_COMMANDS = (
    *("sweep", "capture", "exec", "export", "show", "report", "verify", "merge", "diff"),
    *("engine", "serve", "worker", "rollback", "problems", "candidates", "devices"),
)
_MODULES = {"exec": "execute", "serve": "fleet", "worker": "fleet", "rollback": "fleet"}
# Options after the command's name are its own, even without `--`.
_TAKES_A_COMMAND = {"allow_interspersed_args": False}


def main() -> None:
    cli = app.new_app("Find the fastest kernel for each of your problems, and keep the winners.")
    # Only the one that is asked for, since importing them all takes most of a second.
    for name in [name for name in sys.argv[1:2] if name in _COMMANDS] or _COMMANDS:
        module = import_module(f"cubek.cli.{_MODULES.get(name, name)}")
        settings = _TAKES_A_COMMAND if name in ("capture", "exec") else None
        cli.command(name, context_settings=settings)(getattr(module, f"{name}_command"))
    app.run(cli)


if __name__ == "__main__":
    main()
