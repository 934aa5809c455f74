"""The table of services: where each SDK keeps a reply, and what the reply's words mean.

No SDK is imported. To add a service, add a row.
"""

import errno
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property


class Meaning(Enum):
    """What an error says about trying again."""

    OUTAGE = auto()  # retry: the service is failing
    THROTTLED = auto()  # retry, and slow down
    CONFLICT = auto()  # retry: the service is well, and only this call was unlucky
    SPENT = auto()  # the account has no credit left, which no wait cures
    PERMANENT = auto()


@dataclass(frozen=True)
class Service:
    """How to read one SDK's errors. Each string is a list, separated by spaces.

    A path such as `response.Error.Code` steps through attributes and keys, and calls a step that
    ends in `()`.

    Attributes:
        errors: The base classes that the row is for, as `package.Class`.
        status: Paths to the HTTP status. The first that leads somewhere holds.
        headers: Paths to the response's headers.
        body: Paths to the response's body, where it can be had without being used up.
        cause: Paths to the error that this one wraps.
        codes: Paths to the service's own codes for the error, the most specific first.
        words: What each word means. An error's words are, in order: its codes, its status, `5xx`,
            `retry-after` if it has that header, and the names of its classes. The first that is
            listed here or in `STATUSES` decides.
    """

    errors: str = ""
    status: str = "response.status_code response.status status_code status"
    headers: str = "response.headers headers"
    # No client has a public way to ask for a body only if it has been read already.
    body: str = "body response._content response._body _content _body"
    cause: str = ""
    codes: str = ""
    words: dict[Meaning, str] = field(default_factory=dict)

    @cached_property
    def meanings(self) -> dict[str, Meaning]:
        rows = (*STATUSES.items(), *self.words.items())
        return {word: meaning for meaning, words in rows for word in words.split()}


OUTAGE, THROTTLED, CONFLICT, SPENT, PERMANENT = Meaning

# 520 to 530 are a CDN's ways to say 502 and 504, but for 526, a bad certificate. 529 is overload.
STATUSES = {OUTAGE: "408 500 502 503 504 520 521 522 523 524 525 527 529 530", THROTTLED: "429"}

# With `true` or `false`, these overrule all but spent credit.
SHOULD_RETRY_HEADERS = ("x-should-retry", "stripe-should-retry")

_OPENAI_SPENT = """
    insufficient_quota billing_hard_limit_reached billing_not_active credit_balance_exhausted
    api_key_spend_limit_exceeded project_spend_limit_exceeded organization_spend_limit_exceeded
    organization_usage_limit_exceeded
"""
_ANTHROPIC_SPENT = """
    billing_error contract_spend_limit_reached enforced_spend_limit_reached
    linked_organization_spend_limit_reached
"""

# What only the body tells, whichever client fetched it: by status or gRPC code, a lower-case text
# in the body's start, its meaning, and the seconds to wait if the reply names none.
BODIES: dict[int | str, list[tuple[str, Meaning, float | None]]] = {
    400: [("credit balance is too low", SPENT, None)],  # Anthropic
    403: [
        ("secondary rate limit", THROTTLED, 60),  # GitHub
        ('ratelimitexceeded"', THROTTLED, None),  # Google, also as userRateLimitExceeded
        ('"rate_limit_exceeded"', THROTTLED, None),
    ],
    429: [
        ("secondary rate limit", THROTTLED, 60),
        *[(f'"{code}"', SPENT, None) for code in (_OPENAI_SPENT + _ANTHROPIC_SPENT).split()],
    ],
    "RESOURCE_EXHAUSTED": [
        ("larger than max", PERMANENT, None),
        ("metadata size exceeds", PERMANENT, None),
    ],
    "UNAVAILABLE": [("certificate_verify_failed", PERMANENT, None)],
}

ANY_CLIENT = Service()

SERVICES = (
    # botocore.retries, and the errors that the service models mark as retryable under a name that
    # is never used for a permanent one. An event stream spells its codes in lower camel case.
    Service(
        errors="botocore.ClientError",
        status="response.ResponseMetadata.HTTPStatusCode",
        headers="response.ResponseMetadata.HTTPHeaders",
        codes="response.Error.Code",
        words={
            THROTTLED: """
                Throttling ThrottlingException ThrottledException RequestThrottledException
                TooManyRequestsException ProvisionedThroughputExceededException SlowDown
                RequestLimitExceeded BandwidthLimitExceeded LimitExceededException
                RequestThrottled EC2ThrottledException throttlingException
            """,
            CONFLICT: """
                TransactionInProgressException PriorRequestNotComplete BadDigest
                ReplicatedWriteConflictException RetryableConflictException
                StreamSessionAccessNotReadyException
            """,
            OUTAGE: """
                RequestTimeout RequestTimeoutException IDPCommunicationError InternalError
                InternalServerException ServiceUnavailableException internalServerException
                serviceUnavailableException modelStreamErrorException
            """,
        },
    ),
    Service(
        errors="botocore.BotoCoreError",
        cause="kwargs.error",
        words={OUTAGE: "ConnectionError HTTPClientError IncompleteReadError ChecksumError"},
    ),
    Service(errors="boto3.S3UploadFailedError", cause="__context__"),
    Service(
        errors="boto3.RetriesExceededError s3transfer.RetriesExceededError", cause="last_exception"
    ),
    # In a stream, an error has a code but no status, or the stream's 200.
    Service(
        errors="openai.APIError",
        codes="code type",
        words={
            SPENT: _OPENAI_SPENT + "402",
            THROTTLED: "rate_limit_exceeded rate_limit_error",
            CONFLICT: "409",
            OUTAGE: "server_error server_overloaded 5xx APIConnectionError",
        },
    ),
    Service(
        errors="anthropic.APIError anthropic.RetryableError",
        codes="body.error.details.error_code body.error.type",
        words={
            SPENT: _ANTHROPIC_SPENT + "402",
            THROTTLED: "rate_limit_error",
            CONFLICT: "409 RetryableError",
            OUTAGE: "overloaded_error api_error timeout_error 5xx APIConnectionError",
        },
    ),
    Service(
        errors="stripe.APIConnectionError",
        codes="should_retry",
        words={OUTAGE: "True", PERMANENT: "False"},
    ),
    Service(
        errors="stripe.StripeError",
        status="http_status",
        codes="json_body.error.code",
        words={THROTTLED: "rate_limit", CONFLICT: "lock_timeout 409", OUTAGE: "5xx"},
    ),
    Service(
        errors="azure.AzureError",
        cause="inner_exception",
        codes="error_code",
        words={
            THROTTLED: "ServerBusy",
            CONFLICT: "retry-after",
            OUTAGE: "ServiceRequestError ServiceResponseError IncompleteReadError",
        },
    ),
    # google-api-core, over REST or gRPC, and google-genai.
    Service(
        errors="google.GoogleAPICallError google.APIError",
        status="code",
        headers="response.headers response.trailing_metadata()",
        words={CONFLICT: "Aborted"},
    ),
    Service(
        errors="google.GoogleAuthError",
        codes="retryable",
        words={OUTAGE: "True TransportError TimeoutError"},
    ),
    Service(
        errors="googleapiclient.HttpError", status="resp.status", headers="resp", body="content"
    ),
    Service(errors="urllib.HTTPError", body="fp.peek()"),
    Service(
        errors="urllib.URLError",
        codes="reason.errno",
        words={OUTAGE: f"{errno.ENETUNREACH} {errno.EHOSTUNREACH} ContentTooShortError"},
    ),
    Service(
        errors="socket.gaierror http.IncompleteRead http.BadStatusLine",
        words={OUTAGE: "gaierror IncompleteRead BadStatusLine"},
    ),
    Service(
        errors="grpc.RpcError",
        headers="trailing_metadata()",
        body="details()",
        codes="code().name",
        words={THROTTLED: "RESOURCE_EXHAUSTED", OUTAGE: "UNAVAILABLE DEADLINE_EXCEEDED"},
    ),
)
