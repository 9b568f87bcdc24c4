// Does for the official Node.js client what messages.py does for the Python ones.

import OpenAI from "openai";

const [url, ...cases] = process.argv.slice(2);
for (const name of cases) {
  const defaultHeaders = { "x-case": name };
  const openai = new OpenAI({ baseURL: `${url}/v1`, apiKey: "unused", defaultHeaders });
  const { choices, usage } = await openai.chat.completions
    .stream({
      model: "small",
      messages: [{ role: "user", content: "What do rivers do?" }],
      stream_options: { include_usage: true },
    })
    .finalChatCompletion();
  const read = {
    texts: choices.map((choice) => choice.message.content),
    finished: choices[0]?.finish_reason === "stop",
    usage: [usage?.prompt_tokens, usage?.completion_tokens],
  };
  console.log(JSON.stringify({ client: "node_chat", case: name, read }));
}
