"""The built-in tables: what a card measured, as `DEVICE_ID.json`. See CONTRIBUTING.md."""
