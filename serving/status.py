"""Failures of a request, as gRPC status codes, and the limits on a request."""

import grpc

MAX_REQUEST_BYTES = 32 * 2**20
MAX_ROWS = 10_000


class RequestError(Exception):
    def __init__(self, message: str, code: grpc.StatusCode = grpc.StatusCode.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.code = code
