import uuid

import pytest
import sqlalchemy as sa
from backends.postgres_server import URL, Database


@pytest.fixture(scope="module")
def database():
    url, name = sa.make_url(URL), f"test_{uuid.uuid4().hex}"
    server = sa.create_engine(url.set(drivername="postgresql+psycopg"), poolclass=sa.NullPool)
    with server.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.execute(sa.text(f"CREATE DATABASE {name}"))
        try:
            yield Database(url.set(database=name))
        finally:
            connection.execute(sa.text(f"DROP DATABASE {name} WITH (FORCE)"))
