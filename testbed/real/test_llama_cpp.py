"""The official openai client, through `tokenclock up`, to two real llama.cpp servers.

Run it with `make test-real`, which sets the variables that servers.py reads.
"""

import os
import subprocess
import threading
import time
import unittest
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import openai
from openai.types.chat import ChatCompletionChunk, ChatCompletionMessageParam
from servers import MODEL, Llama, get_json, llama, tokenclock_up

FIRST_TOKEN_S = 5
STALL_S = 3
SLACK_S = 1.5
STORY = "Tell me a long story about a river."
CUT_POINTS = range(1, 21)
CUT_ANSWER_TOKENS = 32

Messages = list[ChatCompletionMessageParam]


@dataclass
class Answer:
    text: str
    finish_reason: str | None
    backend: str | None
    attempts: int
    seconds: float
    input_tokens: int
    cached_tokens: int


def client_of(url: str) -> openai.OpenAI:
    # With the client's own retries off, every recovery is the filter's.
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=direct)


def stream(
    client: openai.OpenAI, prompt: str | Messages, tokens: int
) -> openai.Stream[ChatCompletionChunk]:
    return client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt,
        max_tokens=tokens,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    )


def ask(client: openai.OpenAI, prompt: str | Messages, tokens: int = 24) -> Answer:
    started = time.monotonic()
    response = stream(client, prompt, tokens)
    chunks = list(response)
    choices = [choice for chunk in chunks for choice in chunk.choices]
    usage = chunks[-1].usage
    assert usage and usage.prompt_tokens_details, "llama.cpp reports its cached tokens"
    return Answer(
        text="".join(choice.delta.content or "" for choice in choices),
        finish_reason=choices[-1].finish_reason,
        backend=response.response.headers.get("x-tokenclock-backend"),
        attempts=int(response.response.headers.get("x-tokenclock-attempts", 0)),
        seconds=time.monotonic() - started,
        input_tokens=usage.prompt_tokens,
        cached_tokens=usage.prompt_tokens_details.cached_tokens or 0,
    )


def opening() -> Messages:
    """The first turn of a conversation that no server has cached."""
    return [{"role": "user", "content": f"{uuid.uuid4()} {STORY * 6}"}]


def next_turn(messages: Messages, answer: Answer) -> Messages:
    return [
        *messages,
        {"role": "assistant", "content": answer.text},
        {"role": "user", "content": "Go on."},
    ]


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

    def start(self, config: dict[str, Any], first_token_s: int, stall_s: int) -> openai.OpenAI:
        """A new proxy, so that no test inherits another's view of the backends."""
        print(flush=True)
        self.a.wait_until_idle()
        self.b.wait_until_idle()
        stack = ExitStack()
        self.addCleanup(stack.close)
        self.proxy = stack.enter_context(tokenclock_up(config, first_token_s, stall_s))
        return stack.enter_context(client_of(self.proxy.url))

    def guard(self, first_token_s: int = FIRST_TOKEN_S, stall_s: int = STALL_S) -> openai.OpenAI:
        """One server is preferred, and the other is the fallback."""
        backends = {"a": {"url": self.a.url}, "b": {"url": self.b.url}}
        routing = {"prefer": ["a"], "fallback": ["b"]}
        return self.start({"backends": backends, "routing": routing}, first_token_s, stall_s)

    def pool(self, first_token_s: int = FIRST_TOKEN_S) -> openai.OpenAI:
        """Both servers are replicas of one backend."""
        backends = {"pool": {"urls": [self.a.url, self.b.url]}}
        config = {"backends": backends, "routing": {"prefer": ["pool"]}}
        return self.start(config, first_token_s, STALL_S)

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
            status = get_json(f"{self.proxy.url}/tokenclock/status")
            moved = [ask(client, STORY) for _ in range(3)]

        health = next(backend for backend in status["backends"] if backend["name"] == "a")["health"]
        print(f"Traffic moved after {before} calls: {health[0]}", flush=True)
        self.assertIn(health[0]["signal"], ["cv", "mean_gap", "first_token"])
        # One of them may be a probe.
        self.assertGreaterEqual(sum(answer.backend == "b" for answer in moved), 2)
        self.assertEqual({answer.attempts for answer in moved}, {1})

    def test_the_second_turn_of_a_conversation_meets_its_cache(self) -> None:
        client = self.pool(first_token_s=120)
        # With an odd number, round robin would send each second turn to the other replica.
        conversations = [opening() for _ in range(3)]

        firsts = [ask(client, messages) for messages in conversations]
        seconds = [
            ask(client, next_turn(*turn)) for turn in zip(conversations, firsts, strict=True)
        ]

        for first, second in zip(firsts, seconds, strict=True):
            cached = [f"{turn.cached_tokens} of {turn.input_tokens}" for turn in (first, second)]
            print(f"Cached tokens: {', then '.join(cached)}", flush=True)
            self.assertLess(first.cached_tokens, first.input_tokens / 2)
            self.assertGreaterEqual(second.cached_tokens, first.input_tokens * 0.9)
        self.assertEqual(len({timeline["replica"] for timeline in self.proxy.timelines(6)}), 2)

    def test_the_other_replica_answers_for_a_frozen_one(self) -> None:
        client = self.pool()
        question = "What is the capital of France?"
        # The first calls find the replicas. Then the question has one of its own.
        for prompt in ["One", "Two", "Three", question]:
            ask(client, prompt, tokens=4)
        home = self.proxy.timelines(4)[-1]["replica"]
        frozen, other = (self.a, self.b) if self.a.url.endswith(home) else (self.b, self.a)

        with frozen.frozen():
            answer = ask(client, question)

        self.assertIn("Paris", answer.text)
        self.assertEqual((answer.backend, answer.attempts), ("pool", 2))
        failed, served = self.proxy.timelines(6)[-2:]
        self.assertEqual((failed["replica"], failed["retry"]), (home, "sibling"))
        self.assertEqual(f"http://{served['replica']}", other.url)

    def test_the_probe_finds_how_it_continues(self) -> None:
        command = [os.environ["TOKENCLOCK"], "probe", self.a.url, "--continuation"]

        printed = subprocess.check_output([*command, "--max-tokens", "48"], text=True)

        print(f"\n{printed}", flush=True)
        self.assertIn("continuation: continue_final_message", printed)


class BrokenAnswers(unittest.TestCase):
    a: Llama
    b: Llama

    @classmethod
    def setUpClass(cls) -> None:
        # llama.cpp rounds differently when it reads many tokens at once than when it writes one.
        # After a prefill it would then sometimes choose another word, with or without a proxy.
        exact = ("--ubatch-size", "1")
        servers = ExitStack()
        cls.addClassCleanup(servers.close)
        cls.a, cls.b = servers.enter_context(llama(*exact)), servers.enter_context(llama(*exact))

    def test_an_answer_survives_a_replica_that_is_killed_or_frozen(self) -> None:
        with client_of(self.a.url) as client:
            unbroken = ask(client, STORY, CUT_ANSWER_TOKENS)
        self.assertEqual(unbroken.finish_reason, "length")

        texts = {
            cut: self.break_answer(cut, Llama.killed if cut % 2 else Llama.frozen, unbroken)
            for cut in CUT_POINTS
        }

        others = {cut: text for cut, text in texts.items() if text != unbroken.text}
        print(f"{len(texts) - len(others)} of {len(texts)} equal the unbroken answer", flush=True)
        self.assertLessEqual(len(others), 1, f"{unbroken.text!r} became {others}")

    def break_answer(
        self, cut: int, fault: Callable[[Llama], AbstractContextManager[None]], unbroken: Answer
    ) -> str:
        """The text of an answer whose replica fails once the client has `cut` tokens."""
        pool = {"urls": [self.a.url, self.b.url], "continuation": "continue_final_message"}
        config = {"backends": {"pool": pool}, "routing": {"prefer": ["pool"]}}
        self.a.wait_until_idle()
        self.b.wait_until_idle()
        with tokenclock_up(config, 120, STALL_S) as proxy, client_of(proxy.url) as client:
            response = stream(client, STORY, CUT_ANSWER_TOKENS)
            server = self.a if self.a.is_busy() else self.b
            chunks = [next(response) for _ in range(1 + cut)]
            with fault(server):
                chunks += response
            timelines = proxy.timelines(2)

        choices = [choice for chunk in chunks for choice in chunk.choices]
        self.assertEqual([timeline["kind"] for timeline in timelines], ["first", "continuation"])
        # llama.cpp gives each chunk its own `created`, also in an unbroken answer.
        self.assertEqual(len({chunk.id for chunk in chunks}), 1)
        self.assertEqual([it.delta.role for it in choices if it.delta.role], ["assistant"])
        self.assertEqual([it.finish_reason for it in choices if it.finish_reason], ["length"])
        usage = chunks[-1].usage
        assert usage, "the last chunk has the usage"
        counts = (usage.prompt_tokens, usage.completion_tokens)
        self.assertEqual(counts, (unbroken.input_tokens, CUT_ANSWER_TOKENS))
        return "".join(choice.delta.content or "" for choice in choices)


if __name__ == "__main__":
    unittest.main(verbosity=2)
