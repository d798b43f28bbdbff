import pytest

from cubek.workloads.reading import Reading
from cubek.workloads.sources import read_into
from cubek.workloads.spelling import read_options


@pytest.fixture
def read_any(tmp_path):
    """Reads text from a file whose name says nothing. Gives the work and the reading."""

    def read(text, tokens=(), tp=1, name="input", **defaults):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        reading = Reading(str(tmp_path / name), read_options(defaults), tokens, tp)
        return read_into(reading), reading

    return read
