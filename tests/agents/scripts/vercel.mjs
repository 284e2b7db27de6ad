// Arguments: the provider, "whole" or "streamed", the gateway's URL, the model and the prompt.
import { readFile } from "node:fs/promises";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [api, mode, url, model, prompt] = process.argv.slice(2);
const create = { responses: createOpenAI, chat: createOpenAICompatible, messages: createAnthropic };
const provider = create[api]({ name: "local", baseURL: `${url}/v1`, apiKey: process.env.API_KEY });
const read_file = tool({
  description: "Read a file.",
  inputSchema: z.object({ path: z.string() }),
  execute: ({ path }) => readFile(path, "utf8"),
});
const run = mode === "streamed" ? streamText : generateText;
const result = await run({
  model: provider(model),
  prompt,
  tools: { read_file },
  stopWhen: stepCountIs(2),
  maxRetries: 0,
});
console.log(await result.text);
