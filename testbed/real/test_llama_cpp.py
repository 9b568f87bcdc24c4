"""The official openai client, through `tokenclock up`, to two real llama.cpp servers.

Run it with `make test-real`, which sets the variables that servers.py reads.
"""

import threading
import time
import unittest
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import openai
from openai.types.chat import ChatCompletionChunk
from servers import MODEL, Llama, get_json, llama, tokenclock_up

FIRST_TOKEN_S = 5
STALL_S = 3
SLACK_S = 1.5
STORY = "Tell me a long story about a river."


@dataclass
class Answer:
    text: str
    finish_reason: str | None
    backend: str | None
    attempts: int
    seconds: float


def client_of(url: str) -> openai.OpenAI:
    # With the client's own retries off, every recovery is the filter's.
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=direct)


def stream(client: openai.OpenAI, prompt: str, tokens: int) -> openai.Stream[ChatCompletionChunk]:
    return client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": prompt}],
        max_tokens=tokens,
        temperature=0,
        stream=True,
    )


def ask(client: openai.OpenAI, prompt: str, tokens: int = 24) -> Answer:
    started = time.monotonic()
    response = stream(client, prompt, tokens)
    choices = [choice for chunk in response for choice in chunk.choices]
    return Answer(
        text="".join(choice.delta.content or "" for choice in choices),
        finish_reason=choices[-1].finish_reason,
        backend=response.response.headers.get("x-tokenclock-backend"),
        attempts=int(response.response.headers.get("x-tokenclock-attempts", 0)),
        seconds=time.monotonic() - started,
    )


@contextmanager
def long_prompts(server: Llama) -> Iterator[None]:
    """Three other users, who reach the server directly."""
    done = threading.Event()

    def compete() -> None:
        with client_of(server.url) as client:
            while not done.is_set():
                # A new beginning keeps the prompt out of the server's cache.
                ask(client, f"{uuid.uuid4()} {STORY * 20}", tokens=8)

    with ThreadPoolExecutor() as pool:
        competitors = [pool.submit(compete) for _ in range(3)]
        try:
            yield
        finally:
            done.set()
        for competitor in competitors:
            competitor.result()


class LlamaCpp(unittest.TestCase):
    a: Llama
    b: Llama

    @classmethod
    def setUpClass(cls) -> None:
        servers = ExitStack()
        cls.addClassCleanup(servers.close)
        cls.a, cls.b = servers.enter_context(llama()), servers.enter_context(llama())

    def guard(self, first_token_s: int = FIRST_TOKEN_S, stall_s: int = STALL_S) -> openai.OpenAI:
        """A new proxy, so that no test inherits another's view of the backends."""
        print(flush=True)
        self.a.wait_until_idle()
        proxy = ExitStack()
        self.addCleanup(proxy.close)
        self.url = proxy.enter_context(tokenclock_up(self.a, self.b, first_token_s, stall_s))
        return proxy.enter_context(client_of(self.url))

    def test_a_whole_answer_arrives(self) -> None:
        answer = ask(self.guard(), "What is the capital of France?", tokens=100)

        self.assertIn("Paris", answer.text)
        self.assertEqual((answer.finish_reason, answer.backend, answer.attempts), ("stop", "a", 1))

    def test_the_fallback_answers_for_a_frozen_server(self) -> None:
        client = self.guard()

        with self.a.frozen():
            answer = ask(client, "What is the capital of France?")

        self.assertIn("Paris", answer.text)
        self.assertEqual((answer.backend, answer.attempts), ("b", 2))
        self.assertGreater(answer.seconds, FIRST_TOKEN_S)

    def test_the_client_raises_when_the_server_freezes_mid_answer(self) -> None:
        chunks = stream(self.guard(), STORY, tokens=500)
        beginning = [next(chunks).choices[0].delta.content for _ in range(6)]

        with self.a.frozen(), self.assertRaises(openai.APIError) as raised:
            frozen_at = time.monotonic()
            list(chunks)

        self.assertAlmostEqual(time.monotonic() - frozen_at, STALL_S, delta=SLACK_S)
        self.assertTrue(any(beginning))
        self.assertEqual(raised.exception.code, "stall_timeout")
        self.assertIn("stall_timeout", str(raised.exception))
        print(f"The client raised {raised.exception!r}", flush=True)

    def test_traffic_leaves_a_server_that_long_prompts_have_loaded(self) -> None:
        # No deadline is near, so only the load signals can move traffic.
        client = self.guard(first_token_s=120, stall_s=120)
        self.assertEqual([ask(client, STORY).backend for _ in range(5)], ["a"] * 5)

        with long_prompts(self.a):
            before = 0
            while ask(client, STORY).backend == "a":
                before += 1
                self.assertLess(before, 10, "traffic stays on the loaded server")
            status = get_json(f"{self.url}/tokenclock/status")
            moved = [ask(client, STORY) for _ in range(3)]

        health = next(backend for backend in status["backends"] if backend["name"] == "a")["health"]
        print(f"Traffic moved after {before} calls: {health[0]}", flush=True)
        self.assertIn(health[0]["signal"], ["cv", "mean_gap", "first_token"])
        # One of them may be a probe.
        self.assertGreaterEqual(sum(answer.backend == "b" for answer in moved), 2)
        self.assertEqual({answer.attempts for answer in moved}, {1})


if __name__ == "__main__":
    unittest.main(verbosity=2)
