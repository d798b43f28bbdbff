"""A table and a store keep their findings. Never rewrite the samples."""

import cubek
from cubek.db.store import Store
from tests.formats.test_stored_fingerprints import stored
from tests.formats.test_stored_formats import SAMPLES, TMA


def test_findings_and_contended_trials_are_read(tmp_path):
    store = Store(stored(tmp_path, "0003_findings"), create=False)
    for table in (store.table(), cubek.load(SAMPLES / "table_v1_findings.json")):
        (entry,) = table.entries
        (finding,) = entry.findings
        assert (finding.blueprint, finding.fingerprint) == (TMA, "made-up code")
        assert (entry.finalists, entry.contended_trials) == ((), 2)
