"""The OpenAPI document is true, and no request that schemathesis makes from it is a fault of the server's.

FLASH_TEST_EXAMPLES=300 makes that many for each route, and FLASH_TEST_SEED makes others.
"""

import os
from collections import Counter

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from tests.server.test_access import ACCESS, OK, expected
from tests.support.harness.control_plane import World
from tests.support.harness.populated_server import PopulatedServer

EXAMPLES = int(os.environ.get("FLASH_TEST_EXAMPLES", 3))
SEED = int(os.environ.get("FLASH_TEST_SEED", 0))
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]
# The parts of a made-up request that are replaced by real ones.
_REAL = st.sampled_from(["path and body", "path and body", "path", "none"])


def test_the_document_has_one_error_shape_the_specs_keys_and_descriptions(tmp_path):
    document = World(tmp_path).client("").get("/openapi.json").json()
    schemathesis.openapi.from_dict(document).validate()
    schemas = document["components"]["schemas"]
    operations = [o for p in document["paths"].values() for o in p.values()]
    answers = [answer for one in operations for status, answer in one["responses"].items() if status >= "3"]
    assert {str(answer["content"]) for answer in answers} == {
        str({"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}})
    }
    assert max(Counter(one["operationId"] for one in operations).values()) == 1
    assert schemas["Submission"]["properties"]["spec"] == {"$ref": "#/components/schemas/RunSpec"}
    assert "default" not in schemas["TrainSpec"]["properties"]["epochs"]
    assert schemas["FoundedOrg"]["properties"]["spent_usd"]["description"] == "In this calendar month, by UTC."


def with_one_of(made, real, random):
    """A body that is all made up seldom passes the first check, so this is the real one with one made-up value."""
    if not (isinstance(real, dict) and isinstance(made, dict)):
        return made
    keys = sorted(made) + ["spec"] * len(made) * ("spec" in made)
    return real | {key: with_one_of(made[key], real.get(key), random) for key in random.sample(keys, bool(keys))}


@pytest.mark.timeout(600 + 30 * EXAMPLES)
@pytest.mark.parametrize("backend", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)], indirect=True)
def test_no_request_is_a_fault_of_the_server_and_every_answer_is_as_documented(tmp_path, backend, hub, caplog):
    plane = PopulatedServer(tmp_path, hub)
    statuses = Counter()
    schema = schemathesis.openapi.from_asgi("/v1/openapi.json", plane.world.app)

    def check(name):
        method, path = name.split()
        if path.endswith("/cancel"):
            plane.new_worker()
        operation = schema[f"/v1{path}"][method]
        (values, body) = plane.request(name)
        admitted = 409 if name == "POST /worker/gang" else OK  # This server's workers are in no gang.
        callers = ("admin", "operator", "worker", "member", "host")
        caller = next(one for one in callers if expected(name, one) == admitted)
        key = {"Authorization": plane.callers[caller].headers["Authorization"]}

        def renew_worker():
            """The last one's attempt has moved on, or fallen silent."""
            if caller == "worker":
                key["Authorization"] = plane.new_worker().headers["Authorization"]

        @seed(SEED)
        @settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
        @given(
            st.one_of([operation.as_strategy(mode) for mode in GenerationMode]), _REAL, st.randoms(use_true_random=True)
        )
        def made_up(case, real, random):
            if real != "none":
                case.path_parameters = values
            if real == "path and body":
                case.body = with_one_of(case.body, body, random)
                if name == "POST /worker/reports" and isinstance(case.body, dict):
                    case.body["first"] = 0
            status = case.call_and_validate(headers=key, checks=CHECKS).status_code
            statuses[name, status] += 1
            if method != "GET":  # What was accepted must not break what is shown, or the reconciler.
                plane.world.wait(1, worker=plane.host)
                assert plane.acme.user.get("/runs?limit=3").is_success
            if caller == "worker" and method != "GET":
                worker = plane.world.client(key["Authorization"].split()[1])
                if (method, status) == ("POST", 200) or not worker.get("/worker/assignment").is_success:
                    renew_worker()

        renew_worker()
        real = operation.Case(path_parameters=values)
        if body is not None:
            real.body = body
            real.media_type = operation.get_request_payload_content_types()[0]
        status = real.call_and_validate(headers=key, checks=CHECKS).status_code
        assert status < 300 or status == admitted, name
        renew_worker()
        made_up()

    for name in ACCESS:
        check(name)
        plane.world.user.patch("/orgs/acme", json={"max_gpus": None, "monthly_budget_usd": None})
    print(
        statuses.total(), "requests:", *(f"{n} x {status} {name}" for (name, status), n in statuses.items()), sep="\n"
    )
    assert [record.getMessage() for record in caplog.records if record.levelname == "ERROR"] == []
