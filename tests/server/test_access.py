"""Every route in the OpenAPI document, called by everyone who might try it."""

import pytest

from flash.server.api.errors import STATUSES
from tests.support.harness.populated_server import MARK, PopulatedServer

OWN_KEYS = ("read", "write", "admin")
OTHER_KEYS = ("rival's admin", "operator's read", "operator")
WORKERS = ("worker", "rival's worker", "host")
OK = "ok"


def keys(*answers):
    """For read, write, admin, then the rival's admin, an operator's read key and an operator. Non-keys get 401."""
    return dict(zip((*OWN_KEYS, *OTHER_KEYS), answers, strict=True)) | {"member key": 403}


PUBLIC = None
READS_OWN = keys(OK, OK, OK, OK, OK, OK)
READS_ACMES = keys(OK, OK, OK, 404, 404, 404)
WRITES_OWN = keys(403, OK, OK, OK, 403, OK)
WRITES_ACMES = keys(403, OK, OK, 404, 403, 404)
WATCHES_PLANE = keys(403, 403, 403, 403, OK, OK)
RUNS_PLANE = keys(403, 403, 403, 403, 403, OK)
WORKS = dict.fromkeys(WORKERS, OK)

# Each request names acme's things. They are in an order in which all can succeed.
ACCESS = {
    "GET /health": PUBLIC,
    "GET /ready": PUBLIC,
    "GET /metrics": WATCHES_PLANE,
    "GET /me": READS_OWN,
    "GET /orgs": WATCHES_PLANE,
    "POST /orgs": RUNS_PLANE,
    "PATCH /orgs/{name}": RUNS_PLANE,
    "GET /keys": keys(403, 403, OK, OK, 403, OK),
    "POST /keys": keys(403, 403, OK, 403, 403, OK),
    "DELETE /keys/{key_id}": keys(403, 403, OK, 404, 403, OK),
    "GET /projects": READS_OWN,
    "POST /projects": WRITES_OWN,
    "GET /models": READS_OWN,
    "POST /quotes": keys(OK, OK, OK, 422, 422, 422),
    "GET /doctor": READS_OWN,
    "POST /doctor": READS_OWN,
    "GET /usage": READS_OWN,
    "GET /usage/current": READS_OWN,
    "GET /artifacts/{digest}": READS_ACMES,
    "GET /artifacts/{digest}/size": READS_ACMES,
    "PUT /artifacts/{digest}": WRITES_OWN,
    "POST /artifacts/{digest}/parts": WRITES_ACMES,
    "GET /runs/{run_id}/deploy": READS_ACMES,
    "GET /deployments": READS_OWN,
    "GET /deployments/{model}": READS_ACMES,
    "GET /serve/models": READS_OWN,
    "GET /serve/models/{model}": READS_ACMES,
    "POST /serve/chat/completions": WRITES_ACMES,
    "POST /serve/completions": WRITES_ACMES,
    "POST /serve/responses": WRITES_ACMES,
    "POST /serve/v1/messages": WRITES_ACMES,
    "POST /serve/v1/messages/count_tokens": WRITES_ACMES,
    "POST /runs/{run_id}/chat": WRITES_ACMES,
    "POST /runs/{run_id}/export": WRITES_ACMES,
    "POST /worker/stock": {"host": OK, "worker": 409, "rival's worker": 409},
    "POST /runs/{run_id}/deploy": WRITES_ACMES,
    "DELETE /deployments/{model}": WRITES_ACMES,
    "DELETE /runs/{run_id}/deploy": WRITES_ACMES,
    "GET /worker/build": WORKS,
    "GET /worker/assignment": WORKS,
    "GET /worker/artifacts/{digest}": {"worker": OK, "rival's worker": 404, "host": 404},
    "PUT /worker/artifacts/{digest}": WORKS,
    "PUT /worker/caches/{versions}/{digest}": WORKS,
    "GET /worker/caches/{versions}": WORKS,
    "POST /worker/polls": WORKS,
    "POST /worker/gang": dict.fromkeys(WORKS, 409),
    "POST /worker/reports": WORKS,
    "GET /runs": READS_OWN,
    "POST /runs": keys(403, OK, OK, 422, 403, 422),
    "POST /evaluations": keys(403, OK, OK, 422, 403, 422),
    "POST /predictions": keys(403, OK, OK, 422, 403, 422),
    "POST /sweeps": keys(403, OK, OK, 422, 403, 422),
    "GET /runs/{run_id}": READS_ACMES,
    "GET /runs/{run_id}/logs": READS_ACMES,
    "GET /runs/{run_id}/worker": READS_ACMES,
    "GET /runs/{run_id}/metrics": READS_ACMES,
    "GET /runs/{run_id}/curves": READS_ACMES,
    "GET /runs/{run_id}/rollouts": READS_ACMES,
    "GET /runs/{run_id}/comparison": READS_ACMES,
    "GET /runs/{run_id}/events": READS_ACMES,
    "GET /runs/{run_id}/checkpoints": READS_ACMES,
    "GET /runs/{run_id}/checkpoints/{which}/{file}": READS_ACMES,
    "POST /runs/{run_id}/cancel": WRITES_ACMES,
    "POST /runs/{run_id}/lease": WRITES_ACMES,
    "POST /runs/{run_id}/resume": WRITES_ACMES,
    "DELETE /runs/{run_id}": WRITES_ACMES,
    "GET /envs": READS_OWN,
    "POST /envs": WRITES_OWN,
    "GET /envs/{env_id}": READS_ACMES,
    "GET /envs/{env_id}/package": READS_ACMES,
    "DELETE /envs/{env_id}": WRITES_ACMES,
    "GET /pool/members": WATCHES_PLANE,
    "POST /pool/members": RUNS_PLANE | {"member key": OK},
    "POST /pool/polls": {"member": OK},
    "DELETE /pool/membership": {"member": OK},
}
# These manage acme's keys and limits, as operators may.
FOR_ACME = ("POST /keys", "DELETE /keys/{key_id}", "PATCH /orgs/{name}")


def expected(operation, caller):
    return OK if ACCESS[operation] is PUBLIC else ACCESS[operation].get(caller, 401)


@pytest.mark.parametrize("backend", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)], indirect=True)
def test_each_route_admits_only_those_that_the_table_names(tmp_path, backend, hub):
    plane = PopulatedServer(tmp_path, hub)
    world = plane.world
    paths = plane.callers["nobody"].get("/openapi.json").json()["paths"]
    documented = {f"{method.upper()} {path.removeprefix('/v1')}" for path in paths for method in paths[path]}
    assert documented == ACCESS.keys()
    hidden = {route.path for route in world.app.routes if not getattr(route, "include_in_schema", False)}
    page = {"/", "/dashboard"}  # Files of the package, the same for all.
    assert hidden - page == {"/openapi.json", "/v1/openapi.json", "/v1/worker/link"}  # The proxy's tests have the last.

    def assert_no_leak(answer, operation):
        """An error may repeat what the request named."""
        private = [MARK, plane.done, plane.failed, plane.running, plane.weights, plane.package, plane.spare_key]
        text = answer.text + str(answer.headers)
        (values, body) = plane.request(operation)
        model = f"{MARK}-model"
        for named in [
            *values.values(),
            *([plane.done, plane.environment["id"], model] if isinstance(body, dict) else []),
        ]:
            text = text if answer.is_success else text.replace(named, "")
        assert operation == "GET /worker/build" or not [word for word in private if word in text], operation

    before = world.dump(), world.stored()
    for operation in ACCESS:
        for caller in plane.callers:
            status = expected(operation, caller)
            if status != OK:
                answer = plane.call(caller, operation)
                assert answer.status_code == status, (operation, caller, answer.text)
                fields = {"code", "detail", *(("type", "error") if " /serve/" in operation else ())}
                assert (set(answer.json()), STATUSES[answer.json()["code"]]) == (fields, status)
                assert_no_leak(answer, operation)
        assert (world.dump(), world.stored()) == before, operation

    # What outsiders may do, they do to their own things.
    views = [one for one in ACCESS if one.startswith("GET") and expected(one, "admin") == OK]
    seen = [plane.call("admin", one).content for one in views]
    for operation in ACCESS:
        for caller in (*OTHER_KEYS, "rival's worker", *(plane.callers if ACCESS[operation] is PUBLIC else ())):
            if expected(operation, caller) == OK and operation not in FOR_ACME:
                answer = plane.call(caller, operation)
                assert answer.is_success, (operation, caller, answer.text)
                assert_no_leak(answer, operation)
    assert [plane.call("admin", one).content for one in views] == seen

    for operation in ACCESS:
        insiders = (
            *OWN_KEYS,
            "host" if "/stock" in operation else "worker",
            "member",
            "member key",
            *(["operator"] if operation in FOR_ACME else []),
        )
        rightful = [caller for caller in insiders if expected(operation, caller) == OK]
        can_repeat = not operation.startswith(
            ("DELETE /runs", "DELETE /envs", "DELETE /dep", "POST /runs/{run_id}/resume")
        )
        for caller in rightful if can_repeat else rightful[:1]:
            answer = plane.call(caller, operation)
            assert answer.is_success, (operation, caller, answer.text)
