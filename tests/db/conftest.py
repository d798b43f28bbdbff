from tests.db.postgres import db_location, postgres_url  # noqa: F401
