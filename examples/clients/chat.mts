// Streams one chat completion through tokenclock, within a time budget.

import { setTimeout as sleep } from "node:timers/promises";

const ADVICE = {
  queue_full: "the service is busy; try later",
  queue_timeout: "the service is busy; try later",
  model_load_timeout: "the model is still loading; try later",
  response_timeout: "the proxy has retried what it could; stream, or ask for less",
  request_too_large: "the request is over the proxy's limit; send less",
  no_backend: "no backend takes this API or class for this model; do not try again",
  first_token_timeout: "the proxy has retried what it could; try a shorter prompt",
  stall_timeout: "the answer is partial; offer to continue it",
  slow_stream: "the answer is partial; offer to continue it",
  truncated: "the answer is partial; offer to continue it",
  answer_too_large: "the answer is over the proxy's limit; ask for less",
  total_timeout: "the time is spent; ask for less, or allow more",
  invalid_header: "a header of this client is malformed",
  upload_timeout: "the request stopped on its way; send it again",
  upstream_error: "the backend's own error; see its message",
  unreachable: "the proxy did not answer",
};
// No backend has worked on these, so asking again costs nothing.
const NOT_STARTED = ["queue_full", "queue_timeout", "model_load_timeout"];
// Lets the proxy's deadline come first: it says why.
const GRACE_MS = 5000;
// With less time than this left, another try is not worth it.
const LEAST_MS = 1000;

type Reason = keyof typeof ADVICE;

interface Chunk {
  error?: { code?: unknown };
  choices?: { delta?: { content?: string | null }; finish_reason?: string | null }[];
}

/** A failed call. It has `retryAfterMs` if it is worth repeating. */
class CallError extends Error {
  readonly reason: Reason;
  readonly retryAfterMs: number | undefined;

  constructor(reason: string, message: string, retryAfterMs?: number) {
    super(message);
    this.reason = Object.hasOwn(ADVICE, reason) ? (reason as Reason) : "upstream_error";
    this.retryAfterMs = retryAfterMs;
  }
}

async function refusal(response: Response): Promise<CallError> {
  const reason = response.headers.get("x-tokenclock-reason") ?? "";
  const waitMs = (Number(response.headers.get("retry-after")) || 1) * 1000;
  const again = NOT_STARTED.includes(reason) && response.headers.get("x-should-retry") !== "false";
  return new CallError(reason, await response.text(), again ? waitMs : undefined);
}

async function* lines(body: ReadableStream<Uint8Array>): AsyncGenerator<string> {
  const decoder = new TextDecoder();
  let open = "";
  try {
    for await (const bytes of body) {
      const parts = (open + decoder.decode(bytes, { stream: true })).split("\n");
      open = parts.pop() ?? "";
      yield* parts;
    }
  } catch {
    // A reset means the same as an early end.
  }
}

async function* attempt(url: string, body: string, leftMs: number): AsyncGenerator<string> {
  const budgetMs = Math.max(1, Math.floor(leftMs));
  const response = await fetch(`${url}/v1/chat/completions`, {
    method: "POST",
    headers: { "content-type": "application/json", "x-tokenclock-budget": `${budgetMs}ms` },
    body,
    signal: AbortSignal.timeout(budgetMs + GRACE_MS),
  }).catch((error: Error) => {
    throw new CallError("unreachable", String(error.cause ?? error));
  });
  if (!response.ok || !response.body) throw await refusal(response);

  let finished = false;
  for await (const line of lines(response.body)) {
    if (!line.startsWith("data:")) continue;
    if (line.slice(5).trim() === "[DONE]") return;
    const chunk = JSON.parse(line.slice(5)) as Chunk;
    if (chunk.error) throw new CallError(String(chunk.error.code), JSON.stringify(chunk.error));
    for (const choice of chunk.choices ?? []) {
      finished ||= Boolean(choice.finish_reason);
      yield choice.delta?.content ?? "";
    }
  }
  if (!finished) throw new CallError("truncated", "the stream ended early");
}

/** Yields the answer's text. What came before a CallError is a valid start of it. */
async function* chat(url: string, model: string, prompt: string, budgetMs: number) {
  const deadline = performance.now() + budgetMs;
  const messages = [{ role: "user", content: prompt }];
  const body = JSON.stringify({ model, messages, stream: true });
  while (true) {
    try {
      return yield* attempt(url.replace(/\/+$/, ""), body, deadline - performance.now());
    } catch (error) {
      const waitMs = error instanceof CallError ? error.retryAfterMs : undefined;
      if (waitMs === undefined || deadline - performance.now() - waitMs < LEAST_MS) throw error;
      await sleep(waitMs);
    }
  }
}

const [url, model, prompt, budget = "30"] = process.argv.slice(2);
if (!url || !model || !prompt || !(Number(budget) > 0)) {
  console.error("usage: chat.mts URL MODEL PROMPT [BUDGET_IN_SECONDS]");
  process.exit(2);
}
try {
  for await (const text of chat(url, model, prompt, Number(budget) * 1000)) {
    process.stdout.write(text);
  }
  console.log();
} catch (error) {
  if (!(error instanceof CallError)) throw error;
  console.error(`\n${error.reason}: ${ADVICE[error.reason]}\n${error.message}`);
  process.exitCode = 1;
}
