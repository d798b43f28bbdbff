"""Finding the calls of AMD's libraries in a log or a script, among whatever else it holds."""

import functools
import json
import re
from collections.abc import Iterator

from cubek.core.errors import InputError
from cubek.workloads.other_tools import hipblaslt, miopen
from cubek.workloads.other_tools.records import Parser, Record, read_records
from cubek.workloads.other_tools.yaml_records import yaml_records
from cubek.workloads.reading import Reading, is_comment, without_colour
from cubek.workloads.work import Work

_FLAGS = r"[ \t]+[-$]\S"
_FUNCTION = r"""function["']? *: *\[? *["']?(?:matmul|rocblas_|gemm)"""
_CALL = re.compile(
    r"(?=[/Mhr{f])(?:"  # passes quickly over what can start no call
    # With no flags, only a path in front tells a command from a sentence.
    r"""(?P<path>/)?MIOpenDriver(?:\.exe)?["'}]*[ \t]+(?P<verb>[\w${}]+)"""
    rf"""(?={_FLAGS}|(?(path)$|(?!)))"""
    rf"""|(?P<bench>(?:hipblaslt|rocblas)-bench)(?:\.exe)?["']?(?={_FLAGS})"""
    rf"|(?P<profile>\{{)[^{{}}]*?{_FUNCTION}"
    rf"|(?P<block>{_FUNCTION}))"
)
_BARE_VERB = re.compile(r"[ \t]*(?:\$\S+[ \t]+)?(?P<verb>conv(?:fp\d+|bfp\d+|int8)?)(?=[ \t]+-\S)")
_RESULT_HEADER = re.compile(r"[ \t]*(?:\[(\d+)\]:)?((?:function,)?transA,transB,.*\ba_type,.*)")
_YAML_START = re.compile(r"(?:\s|#.*)*+(?:---|- |\w+:\s*\n)")
_SIGNS = ("MIOpenDriver", "-bench", "function", "transA,transB,", "conv")
_COUNT = re.compile(r"[ \t]*([0-9]{1,9})[ \t](?:MIOpen[(:].*|\S*)")  # as `uniq -c` writes it
_REMEMBERED_LINES = 2**14  # a long log is a few lines, repeated


def first_call(text: str) -> int | None:
    """The number of the first line that is a call or a result's header, if there is one."""
    if not any(sign in text for sign in _SIGNS):
        return None
    lines = _lines(text)
    call, result = next(_calls(lines), None), next(_results(lines), None)
    return min(filter(None, (call and call.line, result and result.line - 1)), default=None)


def read_log(text: str, reading: Reading) -> list[Work]:
    lines = _lines(text)
    records = list(_calls(lines))
    parsers = {record.parse for record in records}
    if records and parsers <= {hipblaslt.parse_profile, _parse_fragment}:
        records = _as_yaml(text, must=_parse_fragment in parsers) or records
    works = read_records(records, reading)
    # A result mostly repeats the command that was echoed above it.
    echoed = set(map(_sizes, works)) if hipblaslt.parse_command in parsers else set()
    return works + [x for x in read_records(_results(lines), reading) if _sizes(x) not in echoed]


def _sizes(work: Work) -> tuple[object, ...]:
    return work.problem.extents[:3]


def _as_yaml(text: str, *, must: bool) -> list[Record]:
    """Nothing for a log, which has its records among other lines."""
    try:
        records = yaml_records(text)
    except InputError:
        if must and _YAML_START.match(text):
            raise
        return []
    return [Record(line, hipblaslt.parse_record, json.dumps(keys)) for line, keys in records]


def _parse_fragment(text: str, reading: Reading) -> list[Work]:
    raise InputError("a record of several lines is read only from a file that is all YAML")


def _lines(text: str) -> list[str]:
    """A line that ends in a backslash takes in the next, and leaves it blank."""
    lines = without_colour(text).replace("\N{NO-BREAK SPACE}", " ").split("\n")
    parts: list[str] = []
    start = 0
    for index, line in enumerate(lines):
        line = line.rstrip()
        lines[index] = ""
        if line.endswith("\\") and index + 1 < len(lines) and (parts or not is_comment(line)):
            parts.append(line[:-1])
        else:
            lines[start] = " ".join([*parts, line]) if parts else line
            start, parts = index + 1, []
    return lines


def _calls(lines: list[str]) -> Iterator[Record]:
    calls_in = functools.lru_cache(_REMEMBERED_LINES)(_calls_in)
    for number, line in enumerate(lines, start=1):
        for call in calls_in(line):
            yield Record(number, *call)


def _calls_in(line: str) -> list[tuple[Parser, str, int]]:
    """Processes that share a log can leave several calls on one line."""
    if not any(sign in line for sign in _SIGNS) or is_comment(line):
        return []
    found = list(_CALL.finditer(line))
    if not found and (bare := _BARE_VERB.match(line)):
        found = [bare]
    calls: list[tuple[Parser, str, int]] = []
    for index, call in enumerate(found):
        assert call.lastgroup is not None
        end = found[index + 1].start() if index + 1 < len(found) else len(line)
        before = line[found[index - 1].end() if index else 0 : call.start()]
        counted = None if index else _COUNT.fullmatch(before)
        count = int(counted[1]) if counted else 1
        parse: Parser
        if call.lastgroup == "verb":
            parse = miopen.parse_logged_command if "[LogCmd" in before else miopen.parse_command
            count = 0 if "[LogCmdFind" in before else count  # a search, before the real call
        elif call.lastgroup == "bench":
            parse = hipblaslt.parse_command
        else:
            parse = hipblaslt.parse_profile if call.lastgroup == "profile" else _parse_fragment
        calls.append((parse, line[call.start(call.lastgroup) : end], count))
    return calls


def _results(lines: list[str]) -> Iterator[Record]:
    """The rows under each header. A run prints one for each solution, then its winner again."""
    for index, line in enumerate(lines):
        if "transA,transB," not in line or not (header := _RESULT_HEADER.fullmatch(line)):
            continue
        is_first = header[1] in (None, "0") and "Winner" not in lines[max(index - 1, 0)]
        for below in range(index + 1, len(lines)):
            if not re.match(r"[ \t]*(\w+,)?[NTC],[NTC],", lines[below]):
                break
            yield Record(
                below + 1, hipblaslt.parse_result, f"{header[2]}\n{lines[below]}", is_first
            )
