"""Calls each model of examples/estate.yaml with the official clients, and prints who answered.

Usage: estate.py BASE_URL ROUNDS

The judging is done by testbed/tests/e2e/install/sdks.rs.
"""

import json
import sys
from collections import Counter
from itertools import cycle, islice

import anthropic
import openai

CALLERS = [
    {"x-tenant": tenant, "x-tokenclock-class": kind}
    for tenant in ("product", "research")
    for kind in ("interactive", "batch")
]


def main(url: str, rounds: int) -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
    answers: Counter[str] = Counter()
    for headers in islice(cycle(CALLERS), rounds):
        for model in ("chat-70b", "coder-32b"):
            stream = client.chat.completions.create(
                model=model,
                messages=[{"role": "user", "content": "Who are you?"}],
                stream=True,
                extra_headers=headers,
            )
            text = "".join(it.delta.content or "" for chunk in stream for it in chunk.choices)
            answers[f"{model} streamed by {text}"] += 1
            whole = client.chat.completions.create(
                model=model,
                messages=[{"role": "user", "content": "Who are you?"}],
                extra_headers=headers,
            )
            answers[f"{model} answered by {whole.choices[0].message.content}"] += 1
        vectors = client.embeddings.create(model="embed-small", input="Hi", extra_headers=headers)
        answers[f"embed-small answered by {vectors.model}"] += 1

    other = anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0)
    seen = {
        "answers": answers,
        "openai_models": [model.id for model in client.models.list()],
        "anthropic_models": [model.id for model in other.models.list()],
    }
    print(json.dumps(seen))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
