"""Arguments: the API, "whole" or "streamed", the gateway's URL, the model and the prompt."""

import os
import sys
from pathlib import Path

import anthropic


@anthropic.beta_tool
def read_file(path: str) -> str:
    """Read a file."""
    return Path(path).read_text()


_, mode, url, model, prompt = sys.argv[1:]
client = anthropic.Anthropic(base_url=url, api_key=os.environ["API_KEY"], max_retries=0)
runner = client.beta.messages.tool_runner(
    model=model,
    max_tokens=1024,
    messages=[{"role": "user", "content": prompt}],
    tools=[read_file],
    stream=mode == "streamed",
    max_iterations=2,
)
print(*[block.text for block in runner.until_done().content if block.type == "text"])
