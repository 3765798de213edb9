"""Turns the server's refusals back into the errors that it raised."""

import ssl
from typing import Any

import httpx

from flash.core import errors
from flash.core.errors import FlashError, InputError, UnavailableError


class UnreachableError(UnavailableError):
    """The server did not answer in time."""


class NotAPlaneError(FlashError):
    """Something else answers at the server's address."""


_BY_CODE: dict[str, type[FlashError]] = {
    kind.code: kind
    for kind in (
        *(InputError, errors.TooLargeError, errors.NotFoundError, errors.ConflictError),
        *(errors.RefusedError, errors.ForbiddenError, errors.OverBudgetError),
        *(UnavailableError, errors.TooFastError, errors.StorageError),
    )
}
# For a server from before there were codes, and for a proxy that answers in its stead.
_BY_STATUS: dict[int, type[FlashError]] = {
    401: errors.RefusedError,
    403: errors.ForbiddenError,
    404: errors.NotFoundError,
    409: errors.ConflictError,
    413: errors.TooLargeError,
    422: InputError,
    429: errors.TooFastError,
}


def checked(response: httpx.Response) -> httpx.Response:
    """The response if it is a success. Otherwise it is read, so that `error_of` can tell why not."""
    if not response.is_success:
        response.read()
    return response.raise_for_status()


def certificate_fault(failure: BaseException | None) -> ssl.SSLCertVerificationError | None:
    if failure is None or isinstance(failure, ssl.SSLCertVerificationError):
        return failure
    return certificate_fault(failure.__cause__ or failure.__context__)


def json_of(response: httpx.Response) -> Any:
    try:
        return response.json()
    except ValueError:  # A sign-in page, or another service.
        raise NotAPlaneError(f"what answers at {response.url} is not a Flash server: it sent no JSON") from None


def error_of(failure: httpx.HTTPError, plane: str) -> FlashError:
    if untrusted := certificate_fault(failure):
        return FlashError(
            f"the certificate of {plane} is not trusted ({untrusted.verify_message}); if it is self-signed or from "
            "a private authority, set SSL_CERT_FILE to a file that holds that certificate"
        )
    if not isinstance(failure, httpx.HTTPStatusError):
        return UnreachableError(f"the control plane at {plane} did not answer: {errors.first_line(failure)}")
    response = failure.response
    try:
        detail = (body := response.json())["detail"]
        code = str(body.get("code"))
    except (ValueError, KeyError, TypeError):
        detail = f"{response.url} answered {response.status_code} {response.reason_phrase}"
        code = ""
    if detail in ("Not Found", "Method Not Allowed"):  # All that an older server says of a route that it lacks.
        detail = f"the server at {plane} has no route {response.request.method} {response.url.path}; upgrade it"
    if code == errors.StorageError.code and body.get("disk_full"):
        return errors.DiskFullError(detail)
    if code == errors.FolderNeededError.code:
        return errors.FolderNeededError(detail, body.get("folders", ()))
    if code == "bad_request" and "error" in body:  # A model's, which has the status that its other clients expect.
        return InputError(detail)
    if code not in _BY_CODE and response.is_server_error:
        return UnreachableError(f"the control plane at {plane} did not answer: {detail}")
    return (_BY_CODE.get(code) or _BY_STATUS.get(response.status_code, FlashError))(detail)
