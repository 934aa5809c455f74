"""One call through each real SDK to a loopback URL, with the SDK's own retries on or off."""

import atexit
import contextlib
import functools
import json
import os
import ssl
import struct
import urllib.error
import urllib.request
import zlib

import pytest

from ..http.server import Reply

AWS_ACCOUNT = {"aws_access_key_id": "x", "aws_secret_access_key": "x", "region_name": "eu-west-1"}
MESSAGES = [{"role": "user", "content": "Hello"}]


def forget_accounts(environment):
    """Keep the SDKs from this machine's credentials, proxies and metadata service."""
    for name in list(environment):
        if name.upper().startswith(("AWS_", "OPENAI_", "ANTHROPIC_")) or "PROXY" in name.upper():
            del environment[name]
    environment["AWS_EC2_METADATA_DISABLED"] = "true"
    environment["AWS_CONFIG_FILE"] = environment["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull


def json_reply(status, body, headers=()):
    headers = {"Content-Type": "application/json", **dict(headers)}
    return Reply(status, headers, json.dumps(body).encode())


def event_stream(*events):
    text = "".join(f"event: {name}\ndata: {json.dumps(data)}\n\n" for name, data in events)
    return Reply(200, {"Content-Type": "text/event-stream"}, text.encode())


def aws_stream_error(code):
    fields = {b":message-type": b"exception", b":exception-type": code.encode()}
    headers = b"".join(
        bytes([len(name)]) + name + struct.pack(">BH", 7, len(value)) + value
        for name, value in fields.items()
    )
    prelude = struct.pack(">II", len(headers) + 18, len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + b"{}"
    return Reply(200, {}, message + struct.pack(">I", zlib.crc32(message)))


@functools.cache
def _aws_session():
    return pytest.importorskip("boto3").Session(**AWS_ACCOUNT)


def aws(service, url, own_retries):
    session = _aws_session()
    from botocore.config import Config

    retries = {"mode": "legacy"} if own_retries else {"total_max_attempts": 1}  # its most patient
    client = session.client(service, endpoint_url=url, config=Config(retries=retries))
    return contextlib.closing(client)


def dynamodb(url, own_retries):
    with aws("dynamodb", url, own_retries) as client:
        client.list_tables()


def s3(url, own_retries):
    with aws("s3", url, own_retries) as client:
        client.get_object(Bucket="bucket", Key="key")["Body"].read()


def bedrock_stream(url, own_retries):
    with aws("bedrock-runtime", url, own_retries) as client:
        list(client.converse_stream(modelId="model", messages=[])["stream"])


@functools.cache
def _no_authorities():
    """A context that trusts nobody, and so is quick to make."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _llm(kind, url, own_retries):
    import httpx2

    client = httpx2.Client(verify=_no_authorities())
    return kind(api_key="x", base_url=url, max_retries=2 * own_retries, http_client=client)


def openai(url, own_retries):
    with _llm(pytest.importorskip("openai").OpenAI, url, own_retries) as client:
        client.chat.completions.create(model="model", messages=MESSAGES)


def openai_stream(url, own_retries):
    with _llm(pytest.importorskip("openai").OpenAI, url, own_retries) as client:
        list(client.chat.completions.create(model="model", messages=MESSAGES, stream=True))


def anthropic(url, own_retries):
    with _llm(pytest.importorskip("anthropic").Anthropic, url, own_retries) as client:
        client.messages.create(model="model", max_tokens=1, messages=MESSAGES)


def anthropic_stream(url, own_retries):
    with _llm(pytest.importorskip("anthropic").Anthropic, url, own_retries) as client:
        list(client.messages.create(model="model", max_tokens=1, messages=MESSAGES, stream=True))


def stripe(url, own_retries):
    sdk = pytest.importorskip("stripe")
    import requests

    with requests.Session() as session:
        client = sdk.StripeClient(
            "sk_test_x",
            base_addresses={"api": url},
            max_network_retries=2 * own_retries,
            http_client=sdk.RequestsClient(session=session),
        )
        client.raw_request("post", "/v1/customers", idempotency_key="customer-1")


def azure(url, own_retries):
    core = pytest.importorskip("azure.core")
    from azure.core.pipeline.policies import RetryPolicy
    from azure.core.rest import HttpRequest

    retries = RetryPolicy() if own_retries else RetryPolicy(retry_total=0)
    with core.PipelineClient(url, policies=[retries]) as client:
        client.send_request(HttpRequest("GET", url)).raise_for_status()


def google(url, own_retries):
    """What the generated clients do over REST."""
    exceptions = pytest.importorskip("google.api_core.exceptions")
    import requests
    from google.api_core.retry import Retry

    def get():
        response = requests.get(url, timeout=20)
        if response.status_code >= 400:
            raise exceptions.from_http_response(response)

    (Retry()(get) if own_retries else get)()


def urlopen(url, own_retries):
    try:
        with urllib.request.urlopen(url, timeout=20, context=_no_authorities()) as response:
            response.read()
    except urllib.error.HTTPError as error:
        atexit.register(error.close)  # it is an open response, which Python 3.14 warns about
        raise
