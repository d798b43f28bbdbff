"""The folder of tuned files: what goes in it, and how the engine comes to read it."""

import fcntl
import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from cubek.core.codec import text_digest
from cubek.core.errors import InputError
from cubek.core.files import Kind, replacing
from cubek.core.hardware import Hardware
from cubek.core.result import Result, Timing
from cubek.ops.engine import files
from cubek.ops.engine.files import Entries, Listing
from cubek.ops.engine.installed import Installed
from cubek.ops.engine.names import NAME, down_name, file_names
from cubek.ops.engine.problem import EngineProblem
from cubek.ops.engine.space import Config, blueprint_of

VARIABLES = {"vllm": "VLLM_TUNED_CONFIG_FOLDER", "sglang": "SGLANG_MOE_CONFIG_DIR"}

_LOCK = ".cubek.lock"  # it also names the folder that this one was built on
_MERGED = Kind("an engine's config file", lambda file: True)  # it has been read, and is kept


@dataclass(frozen=True)
class Choice:
    """For one token count. What ran before has no timing if it failed its check or its launch."""

    config: Config
    timing: Timing
    before: Config
    before_timing: Timing | None


@dataclass(frozen=True)
class Written:
    paths: list[Path]
    kernel: str
    choices: dict[int, Choice]


def choose(result: Result, before: Config, default: Config) -> Choice:
    """What ran before stays, unless it lost by more than the noise. Engines replay graphs."""
    was = result.vendor if before == default else result.timing_of(blueprint_of(before))
    best = result.winner(captured=True)
    is_barred = result.no_vendor and before == default
    if was and not is_barred and (result.contended or not best.timing.beats(was, captured=True)):
        return Choice(before, was, before, was)
    return Choice(
        default if best.blueprint.is_vendor else best.blueprint.knobs, best.timing, before, was
    )


class Output:
    def __init__(self, folder: Path, installed: Installed, note: Callable[[str], None]) -> None:
        self._folder, self._installed, self._note = folder.absolute(), installed, note
        self._engine = installed.engine
        named = os.environ.get(VARIABLES[self._engine])
        self._users = list(
            dict.fromkeys([self._folder, *([Path(named).absolute()] if named else [])])
        )

    def _home(self, folder: Path, kernel: str) -> Path:
        return folder / "configs" if (self._engine, kernel) == ("sglang", "moe") else folder

    def users_listings(self, kernel: str, compiler: str) -> list[Listing]:
        """Of this folder, and then of the one that the engine's variable names."""
        return [files.listing(self._home(each, kernel), compiler) for each in self._users]

    def _listings(self, kernel: str, compiler: str) -> list[Listing]:
        shipped = files.listing(self._installed.shipped(kernel), compiler)
        return [*self.users_listings(kernel, compiler), shipped]

    def existing(self, problem: EngineProblem, hardware: Hardware, compiler: str) -> list[Entries]:
        """All the files for it, the first of which is the one to build on."""
        listings = self._listings(problem.kernel, compiler)
        names = file_names(problem, hardware)
        found = (files.entries_in(each, name, self._engine) for name in names for each in listings)
        return list(filter(None, found))

    def has_untimed_half(self, problem: EngineProblem, hardware: Hardware, compiler: str) -> bool:
        """vLLM takes a `_down` file on a path of its own, which no race runs."""
        name = down_name(file_names(problem, hardware)[0])
        listings = self._listings(problem.kernel, compiler)
        return self._engine == "vllm" and any(name in each for each in listings)

    def check(self) -> None:
        """Refuse now what could not be written once the work is done."""
        nearest = next(
            each for each in (self._folder, *self._folder.parents) if os.path.lexists(each)
        )
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise InputError(f"cannot write in {self._folder}; name a folder that you may write to")

    def check_against_live(self, compiler: str) -> None:
        """The folder must not bring back configs that differ from those which the engine now reads.

        It may differ from a folder that it was built on, until a file there changes.
        """
        if len(self._users) < 2:
            return
        own, live = self.users_listings("moe", compiler)
        mark = self._folder / _LOCK
        is_built_on = mark.exists() and mark.read_bytes() == os.fsencode(self._users[1])
        for name in sorted(filter(NAME.fullmatch, own.keys() & live.keys())):
            is_ahead = is_built_on and own[name].stat().st_mtime >= live[name].stat().st_mtime
            if not is_ahead and files.read_entries(own[name]) != files.read_entries(live[name]):
                variable = VARIABLES[self._engine]
                raise InputError(
                    f"{own[name]} would replace {live[name]}, which {variable} names and which has "
                    f"other entries; give a new folder to build on that one, or unset {variable}"
                )

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Shards may share the folder, and each adds to what the others wrote."""
        self._folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(self._folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
            if len(self._users) > 1:
                (self._folder / _LOCK).write_bytes(os.fsencode(self._users[1]))
        finally:
            os.close(lock)

    def write(
        self,
        layer: EngineProblem,
        hardware: Hardware,
        results: Mapping[int, Result],
        defaults: Entries,
    ) -> Written:
        """An engine takes the nearest entry, so a count with no result gets what it had before."""
        compiler = next(iter(results.values())).toolchain.compiler
        name, home = file_names(layer, hardware)[0], self._home(self._folder, layer.kernel)
        if home != self._folder:
            home /= files.version_folder(compiler)
        with self._locked():
            before = next(iter(self.existing(layer, hardware, compiler)), defaults)
            choices = {
                tokens: choose(result, files.nearest(before, tokens), defaults[tokens])
                for tokens, result in results.items()
            }
            entries = {tokens: files.nearest(before, tokens) for tokens in files.TOKENS} | before
            # One that failed at a count that was tuned is trusted at no other.
            failed = [each.before for each in choices.values() if not each.before_timing]
            entries |= {x: files.nearest(defaults, x) for x in entries if entries[x] in failed}
            entries |= {tokens: choice.config for tokens, choice in choices.items()}
            up = {tokens: files.halves(config)[0] for tokens, config in entries.items()}
            down = {tokens: files.halves(config)[1] for tokens, config in entries.items()}
            paths = {home / name: up}
            own = self.users_listings(layer.kernel, compiler)[0]
            # SGLang would pair ours with one in the folder of any release of Triton.
            if self._engine == "sglang" and (down != up or down_name(name) in own):
                paths[home / down_name(name)] = down
            if layer.is_moe:
                self._carry_over(compiler, but=name)
            for path in reversed(paths):
                self._replace(path, paths[path])
        return Written(list(paths), layer.kernel, choices)

    def _replace(self, path: Path, entries: Entries) -> None:
        notes = {}
        if path.exists():
            if (old := files.read_entries(path)) == entries:
                return
            document = files.read_document(path)
            notes = {key: document[key] for key in document if key == files.VERSION_KEY}
            if any(entries.get(tokens) != old[tokens] for tokens in old):
                copy = path.with_name(f"{path.name}.{text_digest(str(document))[:8]}.bak")
                _put(copy, path.read_bytes())
                self._note(f"the earlier entries are kept in {copy}")
        _put(path, files.text_of(entries, notes).encode())

    def _carry_over(self, compiler: str, but: str) -> None:
        """Copy what the engine would no longer find, once its variable names this folder."""
        home = self._home(self._folder, "moe")
        others = [self._home(each, "moe") for each in self._users[1:]]
        if self._engine == "sglang":  # whose variable stands in for the shipped folder
            others.append(self._installed.shipped("moe"))
        for other in others:
            present = {but, *files.listing(home, compiler)}
            present |= set(map(down_name, present))  # two halves go together
            for name, file in sorted(files.listing(other, compiler).items(), reverse=True):
                if name not in present and file.is_file():
                    _put(home / file.relative_to(other), file.read_bytes())

    def commands(self, written: Sequence[Written]) -> list[str]:
        """For a shell. No variable names the dense kernel's folder, so its files are copied."""
        lines = []
        if any(each.kernel == "moe" for each in written):
            lines.append(f"export {VARIABLES[self._engine]}={shlex.quote(str(self._folder))}")
        dense = [str(path) for each in written if each.kernel == "dense" for path in each.paths]
        shipped = self._installed.shipped("dense")
        if dense and shipped.resolve() != self._folder.resolve():
            # A package's files may be links into an installer's cache, which -b leaves alone.
            lines.append(shlex.join(["cp", "-b", *dict.fromkeys(dense), f"{shipped}/"]))
        return lines


def _put(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, _MERGED) as draft:
        draft.write_bytes(content)
