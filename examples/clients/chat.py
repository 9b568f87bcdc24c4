"""Streams one chat completion through tokenclock, within a time budget."""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.request import Request, urlopen

# No backend has worked on these, so asking again costs nothing.
NOT_STARTED = {"queue_full", "queue_timeout", "model_load_timeout"}
ADVICE = {
    "queue_full": "the service is busy; try later",
    "queue_timeout": "the service is busy; try later",
    "model_load_timeout": "the model is still loading; try later",
    "response_timeout": "the proxy has retried what it could; stream, or ask for less",
    "request_too_large": "the request is over the proxy's limit; send less",
    "no_backend": "no backend takes this API or class for this model; do not try again",
    "first_token_timeout": "the proxy has retried what it could; try a shorter prompt",
    "stall_timeout": "the answer is partial; offer to continue it",
    "slow_stream": "the answer is partial; offer to continue it",
    "truncated": "the answer is partial; offer to continue it",
    "answer_too_large": "the answer is over the proxy's limit; ask for less",
    "total_timeout": "the time is spent; ask for less, or allow more",
    "invalid_header": "a header of this client is malformed",
    "upload_timeout": "the request stopped on its way; send it again",
    "upstream_error": "the backend's own error; see its message",
    "unreachable": "the proxy did not answer",
}
# Lets the proxy's deadline come first: it says why.
GRACE_S = 5.0
# With less time than this left, another try is not worth it.
LEAST_S = 1.0


class CallError(Exception):
    """A failed call. `retry_after` is in seconds, or None if it is not worth repeating."""

    def __init__(self, reason: str, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.reason = reason if reason in ADVICE else "upstream_error"
        self.retry_after = retry_after


def refusal(response: HTTPError) -> CallError:
    reason = response.headers.get("x-tokenclock-reason", "")
    wait = response.headers.get("retry-after", "")
    again = reason in NOT_STARTED and response.headers.get("x-should-retry") != "false"
    retry_after = (int(wait) if wait.isdigit() else 1) if again else None
    return CallError(reason, response.read().decode(errors="replace"), retry_after)


def attempt(url: str, body: bytes, left_s: float) -> Iterator[str]:
    headers = {
        "content-type": "application/json",
        "x-tokenclock-budget": f"{max(1, int(left_s * 1000))}ms",
    }
    request = Request(f"{url}/v1/chat/completions", body, headers)
    try:
        response = urlopen(request, timeout=left_s + GRACE_S)
    except HTTPError as error:
        raise refusal(error) from None
    except (OSError, HTTPException) as error:
        raise CallError("unreachable", str(error)) from None
    finished = False
    try:
        with response:
            for line in response:
                if not (line.startswith(b"data:") and line.endswith(b"\n")):
                    continue
                if line[5:].strip() == b"[DONE]":
                    return
                event = json.loads(line[5:])
                if failure := event.get("error"):
                    code = failure.get("code") if isinstance(failure, dict) else None
                    raise CallError(str(code), json.dumps(failure))
                for choice in event.get("choices", []):
                    finished = finished or bool(choice.get("finish_reason"))
                    yield choice.get("delta", {}).get("content") or ""
    except (OSError, HTTPException):
        pass  # A reset means the same as an early end.
    if not finished:
        raise CallError("truncated", "the stream ended early")


def chat(url: str, model: str, prompt: str, budget_s: float) -> Iterator[str]:
    """Yields the answer's text. What came before a CallError is a valid start of it."""
    deadline = time.monotonic() + budget_s
    messages = [{"role": "user", "content": prompt}]
    body = json.dumps({"model": model, "messages": messages, "stream": True}).encode()
    while True:
        try:
            yield from attempt(url.rstrip("/"), body, deadline - time.monotonic())
            return
        except CallError as error:
            left_s = deadline - time.monotonic()
            if error.retry_after is None or left_s - error.retry_after < LEAST_S:
                raise
            time.sleep(error.retry_after)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("url", "model", "prompt"):
        parser.add_argument(name)
    parser.add_argument("budget", type=float, nargs="?", default=30, help="in seconds")
    args = parser.parse_args()
    try:
        for text in chat(args.url, args.model, args.prompt, args.budget):
            print(text, end="", flush=True)
    except CallError as error:
        print(f"\n{error.reason}: {ADVICE[error.reason]}\n{error}", file=sys.stderr)
        return 1
    print()
    return 0


if __name__ == "__main__":
    sys.exit(main())
