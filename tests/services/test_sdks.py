"""The table of services, against the real SDKs and their own retries."""

import contextlib
import socket
import ssl
import time
import urllib.error

import pytest

import bide
import bide.http
from bide._timing.hints import is_spent_credit
from bide.http import retry_after, throttled, transient
from bide.http._rules import outage
from bide.testing import instant

from ..http.server import RESET, Reply, Server
from . import sdks
from .sdks import aws_stream_error, event_stream, json_reply

CUT = Reply(200, {}, b'{"cut": "short"}', then="cut")
OK = json_reply(200, {})
EMPTY = Reply(200, {}, b"")
NEVER = {"x-should-retry": "false"}


def aws(status, code, headers=()):
    return json_reply(status, {"__type": f"com.amazonaws#{code}"}, headers)


def s3(status, code):
    return Reply(status, {}, f"<Error><Code>{code}</Code></Error>".encode())


def failed(status, headers=(), **fields):
    return json_reply(status, {"error": {"message": "No", **fields}}, headers)


def in_stream(**fields):
    return event_stream(("error", {"type": "error", "error": {"message": "No", **fields}}))


def retry_info(delay):
    return [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": delay}]


SPEND_LIMIT = {"error_code": "enforced_spend_limit_reached"}
CASES = [
    (sdks.dynamodb, aws(400, "ProvisionedThroughputExceededException"), "throttled", None),
    (sdks.dynamodb, aws(400, "Throttling", {"x-amz-retry-after": 1500}), "throttled", 1.5),
    (sdks.dynamodb, aws(400, "TransactionInProgressException"), "conflict", None),
    (sdks.dynamodb, aws(400, "ConditionalCheckFailedException"), "permanent", None),
    (sdks.dynamodb, aws(500, "InternalServerError"), "outage", None),
    (sdks.dynamodb, RESET, "outage", None),
    (sdks.s3, s3(503, "SlowDown"), "throttled", None),
    (sdks.s3, s3(400, "RequestTimeout"), "outage", None),
    (sdks.s3, s3(404, "NoSuchKey"), "permanent", None),
    (sdks.s3, CUT, "outage", None),
    (sdks.bedrock_stream, aws_stream_error("throttlingException"), "throttled", None),
    (sdks.bedrock_stream, aws_stream_error("modelStreamErrorException"), "outage", None),
    (sdks.bedrock_stream, aws_stream_error("validationException"), "permanent", None),
    (sdks.openai, failed(429, {"retry-after-ms": 20}), "throttled", 0.02),
    (sdks.openai, failed(429, code="insufficient_quota"), "spent", None),
    (sdks.openai, failed(402), "spent", None),
    (sdks.openai, failed(409), "conflict", None),
    (sdks.openai, failed(507), "outage", None),
    (sdks.openai, failed(500, NEVER), "permanent", None),
    (sdks.openai, failed(400, {"x-should-retry": "true"}), "conflict", None),
    (sdks.openai, failed(400, code="context_length_exceeded"), "permanent", None),
    (sdks.openai, RESET, "outage", None),
    (sdks.openai_stream, in_stream(type="server_error"), "outage", None),
    (sdks.openai_stream, in_stream(code="rate_limit_exceeded"), "throttled", None),
    (sdks.openai_stream, in_stream(type="invalid_request_error"), "permanent", None),
    (sdks.openai_stream, CUT, "outage", None),
    (sdks.anthropic, failed(529, type="overloaded_error"), "outage", None),
    (sdks.anthropic, failed(429, {"retry-after": 3}, type="rate_limit_error"), "throttled", 3),
    (sdks.anthropic, failed(429, type="rate_limit_error", details=SPEND_LIMIT), "spent", None),
    (sdks.anthropic, failed(400, message="Your credit balance is too low"), "spent", None),
    (sdks.anthropic, failed(429, NEVER), "permanent", None),
    (sdks.anthropic, failed(409), "conflict", None),
    (sdks.anthropic, RESET, "outage", None),
    (sdks.anthropic_stream, in_stream(type="overloaded_error"), "outage", None),
    (sdks.anthropic_stream, in_stream(type="rate_limit_error"), "throttled", None),
    (sdks.anthropic_stream, in_stream(type="invalid_request_error"), "permanent", None),
    (sdks.anthropic_stream, CUT, "outage", None),
    (sdks.stripe, failed(429, {"Stripe-Rate-Limited-Reason": "global-rate"}), "throttled", None),
    (sdks.stripe, failed(429, code="lock_timeout"), "conflict", None),
    (sdks.stripe, failed(400, code="rate_limit"), "throttled", None),
    (sdks.stripe, failed(409), "conflict", None),
    (sdks.stripe, failed(400, {"Stripe-Should-Retry": "true"}), "conflict", None),
    (sdks.stripe, failed(500, {"Stripe-Should-Retry": "false"}), "permanent", None),
    (sdks.stripe, failed(402, code="card_declined"), "permanent", None),
    (sdks.stripe, RESET, "outage", None),
    (sdks.azure, failed(429, {"x-ms-retry-after-ms": 250}), "throttled", 0.25),
    (sdks.azure, failed(503, {"Retry-After": 2}), "throttled", 2),
    (sdks.azure, failed(409, {"Retry-After": 1}), "conflict", 1),
    (sdks.azure, failed(409), "permanent", None),
    (sdks.azure, failed(500), "outage", None),
    (sdks.azure, RESET, "outage", None),
    (sdks.azure, CUT, "outage", None),
    (sdks.google, failed(429, details=retry_info("7s")), "throttled", 7),
    (sdks.google, failed(403, errors=[{"reason": "rateLimitExceeded"}]), "throttled", None),
    (sdks.google, failed(403, errors=[{"reason": "forbidden"}]), "permanent", None),
    (sdks.google, failed(503), "outage", None),
    (sdks.urlopen, failed(429, {"Retry-After": 4}), "throttled", 4),
    (sdks.urlopen, failed(403, message="A secondary rate limit"), "throttled", 60),
    (sdks.urlopen, failed(404), "permanent", None),
    (sdks.urlopen, RESET, "outage", None),
    (sdks.urlopen, CUT, "outage", None),
]
every_case = pytest.mark.parametrize(("call", "reply", "meaning", "hint"), CASES)
CALLS = [sdks.dynamodb, sdks.openai, sdks.anthropic, sdks.stripe, sdks.azure, sdks.urlopen]


def meaning_of(error):
    if not transient(error):
        assert not throttled(error)
        return "spent" if is_spent_credit(error) else "permanent"
    return "throttled" if throttled(error) else "outage" if outage(error) else "conflict"


def close(error):
    if isinstance(error, urllib.error.HTTPError):
        error.close()


def succeeds(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        close(error)
        return False
    return True


@every_case
def test_an_error_is_understood_and_the_recipe_saves_what_the_sdk_would(
    server, monkeypatch, call, reply, meaning, hint
):
    success = EMPTY if call.__name__.endswith("stream") else OK
    errors = []

    def call_once():
        try:
            call(server.url, own_retries=False)
        except Exception as error:
            errors.append((meaning_of(error), retry_after(error)))
            raise

    server.script(reply, success)
    policy = bide.http.policy(before_retry=close)
    with instant():
        is_saved = succeeds(policy.call_sync, call_once)
    assert errors == [(meaning, hint)]
    assert is_saved == (meaning not in ("permanent", "spent"))
    assert len(server.seen) == 1 + is_saved

    if meaning == "permanent":  # spent credit is the one thing that only the SDKs retry
        monkeypatch.setattr(time, "sleep", lambda seconds: None)
        assert not succeeds(call, server.script(reply, success), True)


@pytest.mark.parametrize("call", CALLS)
def test_a_refused_connection_is_an_outage(call):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(Exception, match=r"(?i)connect") as caught:
            call(f"http://127.0.0.1:{unused.getsockname()[1]}", own_retries=False)
    assert meaning_of(caught.value) == "outage"


@pytest.fixture(scope="module")
def untrusted():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    pytest.importorskip("trustme").CA().issue_cert("127.0.0.1").configure_cert(context)
    with Server(tls=context) as server:
        yield server


@pytest.mark.parametrize("call", CALLS)
def test_a_bad_certificate_is_permanent(call, untrusted):
    with pytest.raises(Exception, match=r"(?i)certificate|connection error") as caught:
        call(untrusted.url, own_retries=False)
    assert meaning_of(caught.value) == "permanent"


def test_every_code_that_botocore_retries_is_transient():
    standard = pytest.importorskip("botocore.retries.standard")
    from botocore.exceptions import ClientError

    codes = standard.ThrottledRetryableChecker._THROTTLED_ERROR_CODES
    for code in codes + standard.TransientRetryableChecker._TRANSIENT_ERROR_CODES:
        response = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": 400}}
        assert transient(ClientError(response, "Operation")), code


def test_a_failed_upload_is_judged_by_the_error_behind_it(server, tmp_path):
    (tmp_path / "empty").touch()
    s3_client = sdks.aws("s3", server.script(s3(503, "SlowDown")), own_retries=False)
    with s3_client as client, pytest.raises(Exception, match="Failed to upload") as caught:
        client.upload_file(tmp_path / "empty", "bucket", "key")
    assert meaning_of(caught.value) == "throttled"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_aiobotocore(server, anyio_backend):
    session = pytest.importorskip("aiobotocore.session").get_session()
    from aiobotocore.config import AioConfig

    server.script(aws(400, "ThrottlingException"), RESET, aws(400, "ValidationException"))
    config = AioConfig(retries={"total_max_attempts": 1})
    meanings = []
    async with session.create_client(
        "dynamodb", endpoint_url=server.url, config=config, **sdks.AWS_ACCOUNT
    ) as client:
        for _ in range(3):
            try:
                await client.list_tables()
            except Exception as error:
                meanings.append(meaning_of(error))
    assert meanings == ["throttled", "outage", "permanent"]


def test_googles_errors_that_have_no_response():
    exceptions = pytest.importorskip("google.api_core.exceptions")
    from google.auth.exceptions import RefreshError, TransportError
    from google.rpc.error_details_pb2 import RetryInfo

    exhausted = exceptions.ResourceExhausted("", details=[RetryInfo(retry_delay={"seconds": 9})])
    assert (meaning_of(exhausted), retry_after(exhausted)) == ("throttled", 9)
    for error, meaning in [
        (exceptions.Aborted(""), "conflict"),
        (exceptions.AlreadyExists(""), "permanent"),
        (exceptions.DeadlineExceeded(""), "outage"),
        (TransportError(), "outage"),
        (RefreshError(retryable=True), "outage"),
        (RefreshError(), "permanent"),
    ]:
        assert meaning_of(error) == meaning, error


def test_urllibs_error_keeps_its_body(server):
    with pytest.raises(urllib.error.HTTPError) as caught:
        sdks.urlopen(server.script(Reply(403, {}, b"secondary rate limit")), own_retries=False)
    with contextlib.closing(caught.value) as error:
        assert throttled(error)
        assert error.read() == b"secondary rate limit"


def test_urllibs_failure_to_resolve_is_an_outage_and_a_missing_file_is_not():
    assert transient(urllib.error.URLError(socket.gaierror(socket.EAI_AGAIN, "Try again")))
    assert not transient(urllib.error.URLError(FileNotFoundError(2, "No such file")))
