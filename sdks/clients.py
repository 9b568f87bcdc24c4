"""Streams one answer with each official Python client, and prints what each saw as a JSON line.

Usage: clients.py BASE_URL CASE...

The case goes to the server in the header x-case. The judging is done by testbed/tests/e2e/sdks.rs.
"""

import json
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import anthropic
import ollama
import openai
from google import genai

MODEL = "small"
PROMPT = "What do rivers do?"
KEY = "unused"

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
    ollama_chat,
]


def observe(client: Client, url: str, case: str) -> str:
    name, text, raised, message = client.__name__, "", None, None
    try:
        for piece in client(url, {"x-case": case, "x-client": name}):
            text += piece
    except Exception as error:  # Which error a client raises is the result.
        raised, message = type(error).__name__, str(error)
    seen = {"client": name, "case": case, "text": text, "raised": raised, "message": message}
    return json.dumps(seen)


def main(url: str, *cases: str) -> None:
    with ThreadPoolExecutor(len(CLIENTS)) as pool:
        for case in cases:
            for call in [pool.submit(observe, client, url, case) for client in CLIENTS]:
                print(call.result())


if __name__ == "__main__":
    main(*sys.argv[1:])
