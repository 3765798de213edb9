"""Turns the server's refusals back into the errors that it raised."""

import ssl
from typing import Any

import httpx

from flash.core import errors
from flash.core.errors import FlashError, InputError, UnavailableError


class UnreachableError(UnavailableError):
    """The server did not answer in time."""


class NotAServerError(FlashError):
    """Something other than a Flash server answers at its address."""


_BY_CODE: dict[str, type[FlashError]] = {
    kind.code: kind
    for kind in (
        *(InputError, errors.TooLargeError, errors.NotFoundError, errors.ConflictError),
        *(errors.RefusedError, errors.ForbiddenError, errors.OverBudgetError),
        *(UnavailableError, errors.TooFastError, errors.StorageError),
    )
}
# For a proxy that answers in the server's stead.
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
    """The certificate error among its causes, if there is one."""
    if failure is None or isinstance(failure, ssl.SSLCertVerificationError):
        return failure
    return certificate_fault(failure.__cause__ or failure.__context__)


def json_of(response: httpx.Response) -> Any:
    """Its body, which must be JSON."""
    try:
        return response.json()
    except ValueError:  # A sign-in page, or another service.
        raise NotAServerError(f"what answers at {response.url} is not a Flash server: it sent no JSON") from None


def error_of(failure: httpx.HTTPError, url: str) -> FlashError:
    """The error to raise for a failed request to the server at `url`."""
    if untrusted := certificate_fault(failure):
        return FlashError(
            f"the certificate of {url} is not trusted ({untrusted.verify_message}); if it is self-signed or from "
            "a private authority, set SSL_CERT_FILE to a file that holds that certificate"
        )
    if not isinstance(failure, httpx.HTTPStatusError):
        return UnreachableError(f"the server at {url} did not answer: {errors.first_line(failure)}")
    response = failure.response
    try:
        body = response.json()
        detail = body["detail"]
        code = str(body["code"])
    except (ValueError, KeyError, TypeError):
        detail = f"{response.url} answered {response.status_code} {response.reason_phrase}"
        code = ""
    if code == errors.StorageError.code and body.get("disk_full"):
        return errors.DiskFullError(detail)
    if code == errors.FolderNeededError.code:
        return errors.FolderNeededError(detail, body.get("folders", ()))
    if code == "bad_request" and "error" in body:  # From inference, in the form that OpenAI's clients expect.
        return InputError(detail)
    if code not in _BY_CODE and response.is_server_error:
        return UnreachableError(f"the server at {url} did not answer: {detail}")
    return (_BY_CODE.get(code) or _BY_STATUS.get(response.status_code, FlashError))(detail)
