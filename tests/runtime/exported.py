"""Bundles, as `export --compiled` makes them from a store."""

from cubek.db.store import Store
from tests.cli.commands import call


def export_bundle(table, folder):
    """The command's outcome. The store is gone afterwards."""
    path = folder.with_name("exported.db")
    store = Store(path)
    for hardware in table.devices.values():
        store.add_device(hardware)
    for entry in table.entries:
        store.put_result(entry)
    done = call("cubek-tune export --compiled --json --db", path, folder)
    path.unlink()
    return done
