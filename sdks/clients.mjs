// Does for the official Node.js client what clients.py does for the Python ones.

import OpenAI from "openai";

const model = "small";
const prompt = "What do rivers do?";

/** @typedef {(openai: OpenAI) => AsyncGenerator<string>} Client */

/** @type {Record<string, Client>} */
const clients = {
  async *node_chat(openai) {
    const stream = await openai.chat.completions.create({
      model,
      messages: [{ role: "user", content: prompt }],
      stream: true,
    });
    for await (const chunk of stream) yield chunk.choices[0]?.delta.content ?? "";
  },
  async *node_responses(openai) {
    for await (const event of openai.responses.stream({ model, input: prompt })) {
      if (event.type === "response.output_text.delta") yield event.delta;
    }
  },
};

const [url, ...cases] = process.argv.slice(2);
for (const name of cases) {
  const calls = Object.entries(clients).map(async ([client, stream]) => {
    const defaultHeaders = { "x-case": name, "x-client": client };
    const openai = new OpenAI({ baseURL: `${url}/v1`, apiKey: "unused", defaultHeaders });
    let text = "";
    try {
      for await (const piece of stream(openai)) text += piece;
      return { client, case: name, text };
    } catch (error) {
      if (!(error instanceof Error)) throw error;
      return { client, case: name, text, raised: error.constructor.name, message: error.message };
    }
  });
  for (const seen of await Promise.all(calls)) console.log(JSON.stringify(seen));
}
