import gc
import os
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import chromadb
import platformdirs
import pytest
import sqlalchemy as sa
from backends.postgres_server import URL, Database
from hypothesis import HealthCheck, settings
from support import QUIET, new_name

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Tests move the user's cache folder, and should not download the model again each time.
os.environ.setdefault(
    "FASTEMBED_CACHE_PATH", str(platformdirs.user_cache_path("hybrid-rrf") / "models")
)
os.environ["ANONYMIZED_TELEMETRY"] = "False"


@pytest.fixture(scope="session")
def chroma_server(tmp_path_factory):
    """A client of a `chroma run` server on 127.0.0.1."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("chroma"), "run", "--host", "127.0.0.1"]
    command += ["--port", str(port), "--path", tmp_path_factory.mktemp("chroma")]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            for _ in range(300):
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield chromadb.HttpClient("127.0.0.1", port, settings=QUIET.model_copy())
        finally:
            server.kill()


@pytest.fixture(scope="session")
def opensearch():
    """A client of the test cluster."""
    url = os.environ.get("HYBRID_RRF_OPENSEARCH_URL")
    if not url:
        pytest.skip("set HYBRID_RRF_OPENSEARCH_URL, as printed by .ci/opensearch start")
    from opensearchpy import OpenSearch

    return OpenSearch(url, timeout=90)


@pytest.fixture
def cluster_name(opensearch):
    """A name for an index on the test cluster, deleted afterwards."""
    name = new_name()
    yield name
    opensearch.indices.delete(index=name, ignore_unavailable=True)


def pytest_sessionfinish(session):
    """CI has every server and package, so there a skipped test is a fault."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("HYBRID_RRF_SKIP_NOTHING") and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture
def no_garbage_collection():
    """With every framework loaded, one collection can outlast a test's timeout."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="module")
def database():
    """A database of its own on the test Postgres."""
    url, name = sa.make_url(URL), f"test_{uuid.uuid4().hex}"
    server = sa.create_engine(url.set(drivername="postgresql+psycopg"), poolclass=sa.NullPool)
    with server.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.execute(sa.text(f"CREATE DATABASE {name}"))
        try:
            yield Database(url.set(database=name))
        finally:
            connection.execute(sa.text(f"DROP DATABASE {name} WITH (FORCE)"))
