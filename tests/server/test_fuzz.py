"""schemathesis, on the server's own description of itself: no input earns a 500."""

import os

import pytest
from hypothesis import HealthCheck, Phase, given, settings

from selfright.server.app import ROUTES
from selfright.server.pooling import embeddings, scoring
from tests.support.server import Server
from tests.support.wide import fewer

EXAMPLES = int(os.environ.get("SELFRIGHT_FUZZ_EXAMPLES", fewer(15)))
# Each handler once: the other paths to it take the same bodies. A valid request to scale would
# start any number of processes.
OPERATIONS = {
    route.handler: route
    for route in reversed(ROUTES)
    if (route.bodies or "{" in route.path) and route.path != "/scale_elastic_ep" and not route.form
}
POOLING = {route.handler for route in embeddings.ROUTES + scoring.ROUTES}


@pytest.fixture(scope="module")
def servers(tiny_model):
    """One that generates, and one that pools."""
    flags = ("--max-model-len", 96, "--max-n", 4, "--kv-cache-memory-bytes", "16M")
    with (
        Server(tiny_model, *flags) as generating,
        Server(tiny_model, *flags, "--runner", "pooling") as embedding,
    ):
        yield generating, embedding


@pytest.fixture(scope="module")
def description(servers):
    import schemathesis

    return schemathesis.openapi.from_dict(servers[0].http.get("/openapi.json").json())


@pytest.mark.parametrize("route", OPERATIONS.values(), ids=lambda r: f"{r.method} {r.path}")
@pytest.mark.wide(sample=11)
def test_no_generated_request_is_a_server_error(servers, description, route):
    from schemathesis import GenerationMode

    target = servers[route.handler in POOLING]
    operation = description[route.path.replace(":path}", "}")][route.method]
    cases = operation.as_strategy() | operation.as_strategy(GenerationMode.NEGATIVE)

    @given(cases)
    @settings(
        max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    def check(case):
        if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
            case.body["model"] = target.model  # or nearly every case would stop at that
        response = case.call(base_url=target.url, timeout=120)
        assert response.status_code < 500, response.text

    check()
    assert "Traceback" not in target.log
