"""Arguments: the API, "whole" or "streamed", the gateway's URL, the model and the prompt."""

import os
import sys
from pathlib import Path

from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider


def read_file(path: str) -> str:
    """Read a file."""
    return Path(path).read_text()


api, mode, url, model, prompt = sys.argv[1:]
kind, provider, base_url = {
    "chat": (OpenAIChatModel, OpenAIProvider, f"{url}/v1"),
    "responses": (OpenAIResponsesModel, OpenAIProvider, f"{url}/v1"),
    "messages": (AnthropicModel, AnthropicProvider, url),
}[api]
gateway = provider(base_url=base_url, api_key=os.environ["API_KEY"])
agent = Agent(kind(model, provider=gateway), instructions="Help.", tools=[read_file])


async def drain(context, events):
    """An agent streams its requests if it has a handler for their events."""
    async for _ in events:
        pass


print(agent.run_sync(prompt, event_stream_handler=drain if mode == "streamed" else None).output)
