"""How large a sweep file may be: far above real use, so that a slip fails fast."""

from cubek.core.errors import InputError

MAX_CSV_MIB = 64
MAX_LOG_MIB = 256
MAX_TOML_MIB = 16  # TOML parses at a few MiB a second, and only as a whole
MAX_YAML_MIB = 4  # as a whole; a larger file is read as a log, with a record on each line
MAX_LINES = 2_000_000
MAX_CSV_LINE_CHARACTERS = 50_000
MAX_PROBLEMS = 100_000  # before equal problems are merged; in a log, a repeated line counts once


def check_problem_count(count: int) -> None:
    if count > MAX_PROBLEMS:
        raise InputError(
            f"more than {MAX_PROBLEMS:,} problems, the limit for one file; "
            "list fewer, or split the file"
        )
