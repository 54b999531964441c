"""Errors as OpenAI's clients expect them: a status, and an object with a message, a type, a parameter and a code."""

import logging
from typing import Any

from qwlab.errors import BudgetError, EngineError, QwlabError

MAX_MESSAGE = 1000  # a message may quote the value that it refuses
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(QwlabError):
    def __init__(self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message if len(message) <= MAX_MESSAGE else f"{message[:MAX_MESSAGE]}...")
        self.status, self.param, self.code = status, param and param[:100], code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, BudgetError):
        return ApiError(str(error), code="context_length_exceeded")
    if isinstance(error, QwlabError):
        return ApiError(str(error), 500 if isinstance(error, EngineError) else 400)
    logging.getLogger("qwlab").error("A request failed.", exc_info=error)
    return ApiError(f"The server failed with {type(error).__name__}. Its log has the traceback.", 500)


def shutting_down() -> ApiError:
    return ApiError("The server is shutting down.", 503, code="shutting_down")
