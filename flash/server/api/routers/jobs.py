"""Submit evaluations, predictions and sweeps. The routes under `/runs` list, follow, cancel, resume and delete them."""

from fastapi import Response

from flash.core.wire import EvaluationSubmission, JobKind, PredictionSubmission, Run, SweepSubmission
from flash.server.api.auth import ThePlane, Writer, authenticated_router
from flash.server.api.concurrency_limit import with_concurrency_limit
from flash.server.api.routers.runs import IdempotencyKey, answer_submission

router = authenticated_router()


@router.post("/evaluations", status_code=201)
@with_concurrency_limit
def submit_evaluation(
    plane: ThePlane,
    caller: Writer,
    submission: EvaluationSubmission,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> Run:
    """Checks an evaluation, and queues it. Its `spec` is a run's, with a list of `models`."""
    return answer_submission(plane, caller.org, submission, response, idempotency_key, JobKind.EVALUATION)


@router.post("/predictions", status_code=201)
@with_concurrency_limit
def submit_prediction(
    plane: ThePlane,
    caller: Writer,
    submission: PredictionSubmission,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> Run:
    """Checks a prediction, and queues it. Its `spec` has one of `models`, and the file as `environment.dataset`."""
    return answer_submission(plane, caller.org, submission, response, idempotency_key, JobKind.PREDICTION)


@router.post("/sweeps", status_code=201)
@with_concurrency_limit
def submit_sweep(
    plane: ThePlane,
    caller: Writer,
    submission: SweepSubmission,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> Run:
    """Checks a sweep, and queues it. Its `spec` is a run's, with `over`: a list of values for each dotted key."""
    return answer_submission(plane, caller.org, submission, response, idempotency_key, JobKind.SWEEP)
