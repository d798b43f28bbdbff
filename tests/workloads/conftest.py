import pytest

from cubek.workloads.reading import Deployment, Reading
from cubek.workloads.sources import read_into


@pytest.fixture
def read_any(tmp_path):
    """Reads text from a file whose name says nothing. Gives the work and the reading."""

    def read(text, tokens=None, tp=None, name="input", **defaults):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        reading = Reading(defaults, Deployment(tokens, tp), str(tmp_path / name))
        return read_into(reading), reading

    return read
