import pytest

from tests.orchestrator.server.harness import served_model, serving


@pytest.fixture(scope="module")
def server(request):
    with serving(served_model(**getattr(request.module, "SETTINGS", {}))) as api:
        yield api


@pytest.fixture
def api(server, caplog):
    """The module's server with a fresh script. A test fails if the server logs a traceback."""
    server.backend.__init__()
    yield server
    assert not [record for record in caplog.get_records("call") if record.exc_info]
