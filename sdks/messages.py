"""Has each official Python client put a stream together, and prints what it made as a JSON line.

Usage: messages.py BASE_URL CASE...

The case goes to the server in the header x-case. The judging is done by
testbed/tests/e2e/relay/sdks.rs.
"""

import json
import sys

import anthropic
import ollama
from clients import KEY, MODEL, PROMPT, Headers, open_ai

Read = dict[str, object]


def read(texts: list[str | None], finished: bool, *usage: int | None) -> Read:
    return {"texts": texts, "finished": finished, "usage": usage}


def openai_chat(url: str, headers: Headers) -> Read:
    with open_ai(url, headers).chat.completions.stream(
        model=MODEL,
        messages=[{"role": "user", "content": PROMPT}],
        stream_options={"include_usage": True},
    ) as stream:
        whole = stream.get_final_completion()
    assert whole.usage
    texts = [choice.message.content for choice in whole.choices]
    finished = whole.choices[0].finish_reason == "stop"
    return read(texts, finished, whole.usage.prompt_tokens, whole.usage.completion_tokens)


def openai_completions(url: str, headers: Headers) -> Read:
    chunks = list(
        open_ai(url, headers).completions.create(
            model=MODEL, prompt=PROMPT, stream=True, stream_options={"include_usage": True}
        )
    )
    choices, usage = [choice for chunk in chunks for choice in chunk.choices], chunks[-1].usage
    assert usage and len({chunk.id for chunk in chunks}) == 1
    finished = [choice.finish_reason for choice in choices if choice.finish_reason] == ["stop"]
    text = "".join(choice.text for choice in choices)
    return read([text], finished, usage.prompt_tokens, usage.completion_tokens)


def anthropic_messages(url: str, headers: Headers) -> Read:
    client = anthropic.Anthropic(base_url=url, api_key=KEY, default_headers=headers)
    with client.messages.stream(
        model=MODEL, max_tokens=64, messages=[{"role": "user", "content": PROMPT}]
    ) as stream:
        whole = stream.get_final_message()
    texts = [block.text if block.type == "text" else None for block in whole.content]
    finished = whole.stop_reason == "end_turn"
    return read(texts, finished, whole.usage.input_tokens, whole.usage.output_tokens)


def ollama_chat(url: str, headers: Headers) -> Read:
    client = ollama.Client(host=url, headers=headers)
    chunks = list(client.chat(MODEL, [{"role": "user", "content": PROMPT}], stream=True))
    text, last = "".join(chunk.message.content or "" for chunk in chunks), chunks[-1]
    finished = [chunk.done_reason for chunk in chunks if chunk.done] == ["stop"]
    return read([text], finished, last.prompt_eval_count, last.eval_count)


def main(url: str, *cases: str) -> None:
    for case in cases:
        for client in [openai_chat, openai_completions, anthropic_messages, ollama_chat]:
            made = client(url, {"x-case": case})
            print(json.dumps({"client": client.__name__, "case": case, "read": made}))


if __name__ == "__main__":
    main(*sys.argv[1:])
