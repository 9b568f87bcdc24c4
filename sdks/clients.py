"""Streams one answer with each official Python client, and prints what each saw as a JSON line.

Usage: clients.py BASE_URL BACKEND_HOST CASE...

The case goes to the server in the header x-case. The judging is done by
testbed/tests/e2e/streams/sdks.rs.
"""

import json
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import anthropic
import botocore.session
import ollama
import openai
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from google import genai

MODEL = "small"
PROMPT = "What do rivers do?"
KEY = "unused"
# Bedrock's names have a colon, which a path escapes once and a signature twice.
BEDROCK_MODEL = "us.small-v1:0"
REGION = "us-east-1"
# The mock checks signatures with the same made-up secret.
AWS_SECRET = "not-a-secret"

Headers = dict[str, str]
Client = Callable[[str, Headers], Iterator[str]]


def open_ai(url: str, headers: Headers) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, default_headers=headers)


def openai_chat(url: str, headers: Headers) -> Iterator[str]:
    for chunk in open_ai(url, headers).chat.completions.create(
        model=MODEL, messages=[{"role": "user", "content": PROMPT}], stream=True
    ):
        yield from (choice.delta.content or "" for choice in chunk.choices)


def openai_completions(url: str, headers: Headers) -> Iterator[str]:
    for chunk in open_ai(url, headers).completions.create(model=MODEL, prompt=PROMPT, stream=True):
        yield from (choice.text for choice in chunk.choices)


def openai_responses(url: str, headers: Headers) -> Iterator[str]:
    for event in open_ai(url, headers).responses.create(model=MODEL, input=PROMPT, stream=True):
        if event.type == "response.output_text.delta":
            yield event.delta


def anthropic_messages(url: str, headers: Headers) -> Iterator[str]:
    client = anthropic.Anthropic(base_url=url, api_key=KEY, default_headers=headers)
    with client.messages.stream(
        model=MODEL, max_tokens=16, messages=[{"role": "user", "content": PROMPT}]
    ) as stream:
        yield from stream.text_stream


def google_genai(url: str, headers: Headers) -> Iterator[str]:
    options = genai.types.HttpOptions(base_url=url, headers=headers)
    client = genai.Client(vertexai=False, api_key=KEY, http_options=options)
    for chunk in client.models.generate_content_stream(model=MODEL, contents=PROMPT):
        yield chunk.text or ""


class YieldedError(Exception):
    """An error event that a client hands to its caller, and does not raise on."""


def google_interactions(url: str, headers: Headers) -> Iterator[str]:
    # It would retry a 504 four times, whatever x-should-retry says.
    once = genai.types.HttpRetryOptions(attempts=1)
    options = genai.types.HttpOptions(base_url=url, headers=headers, retry_options=once)
    client = genai.Client(vertexai=False, api_key=KEY, http_options=options)
    events = client.interactions.create(model=MODEL, input=PROMPT, stream=True)
    for event in cast(Iterator[Any], events):
        if event.event_type == "step.delta" and event.delta.type == "text":
            yield event.delta.text
        elif event.event_type == "error":
            raise YieldedError(event.error)


def bedrock(url: str, headers: Headers) -> Any:
    """Botocore builds its clients at run time, so they have no type."""

    def add_headers(request: AWSRequest, **_: object) -> None:
        for name, value in headers.items():
            request.headers[name] = value

    client = botocore.session.get_session().create_client(
        "bedrock-runtime",
        region_name=REGION,
        endpoint_url=url,
        aws_access_key_id=KEY,
        aws_secret_access_key=AWS_SECRET,
        config=Config(retries={"total_max_attempts": 1}),
    )
    client.meta.events.register("before-sign", add_headers)
    return client


def bedrock_converse(url: str, headers: Headers) -> Iterator[str]:
    messages = [{"role": "user", "content": [{"text": PROMPT}]}]
    answer = bedrock(url, headers).converse_stream(modelId=BEDROCK_MODEL, messages=messages)
    for event in answer["stream"]:
        yield event.get("contentBlockDelta", {}).get("delta", {}).get("text", "")


def bedrock_invoke(url: str, headers: Headers) -> Iterator[str]:
    body = json.dumps({"max_tokens": 16, "messages": [{"role": "user", "content": PROMPT}]})
    client = bedrock(url, headers)
    for event in client.invoke_model_with_response_stream(modelId=BEDROCK_MODEL, body=body)["body"]:
        yield json.loads(event["chunk"]["bytes"]).get("delta", {}).get("text", "")


def anthropic_bedrock(url: str, headers: Headers) -> Iterator[str]:
    """Unlike botocore, this client signs accept-encoding too."""
    client = anthropic.AnthropicBedrock(
        base_url=url,
        aws_region=REGION,
        aws_access_key=KEY,
        aws_secret_key=AWS_SECRET,
        default_headers=headers,
    )
    with client.messages.stream(
        model=BEDROCK_MODEL, max_tokens=16, messages=[{"role": "user", "content": PROMPT}]
    ) as stream:
        yield from stream.text_stream


def ollama_chat(url: str, headers: Headers) -> Iterator[str]:
    client = ollama.Client(host=url, headers=headers)
    for chunk in client.chat(MODEL, [{"role": "user", "content": PROMPT}], stream=True):
        yield chunk.message.content or ""


CLIENTS: list[Client] = [
    openai_chat,
    openai_completions,
    openai_responses,
    anthropic_messages,
    google_genai,
    google_interactions,
    bedrock_converse,
    bedrock_invoke,
    anthropic_bedrock,
    ollama_chat,
]
SIGNING_CLIENTS: list[Client] = [bedrock_converse, bedrock_invoke, anthropic_bedrock]


def observe(client: Client, url: str, backend_host: str, case: str) -> str:
    name, text, raised, message = client.__name__, "", None, None
    headers = {"x-case": case, "x-client": name}
    if client in SIGNING_CLIENTS:
        # The signature covers the host, and Envoy's route sets that to the backend's.
        headers["host"] = backend_host
    try:
        for piece in client(url, headers):
            text += piece
    except Exception as error:  # Which error a client raises is the result.
        raised, message = type(error).__name__, str(error)
    seen = {"client": name, "case": case, "text": text, "raised": raised, "message": message}
    return json.dumps(seen)


def main(url: str, backend_host: str, *cases: str) -> None:
    with ThreadPoolExecutor(len(CLIENTS)) as pool:
        for case in cases:
            calls = [pool.submit(observe, client, url, backend_host, case) for client in CLIENTS]
            for call in calls:
                print(call.result())


if __name__ == "__main__":
    main(*sys.argv[1:])
