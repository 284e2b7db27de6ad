"""Arguments: the API, "whole" or "streamed", the gateway's URL, the model and the prompt."""

import os
import sys
from pathlib import Path

import openai
import pydantic


class ReadFile(pydantic.BaseModel):
    """Read a file."""

    path: str


api, mode, url, model, prompt = sys.argv[1:]
client = openai.OpenAI(base_url=f"{url}/v1", api_key=os.environ["API_KEY"], max_retries=0)
common = {"model": model, "tools": [openai.pydantic_function_tool(ReadFile, name="read_file")]}


def complete(messages):
    if mode == "whole":
        return client.chat.completions.parse(messages=messages, **common).choices[0].message
    with client.chat.completions.stream(messages=messages, **common) as stream:
        return stream.get_final_completion().choices[0].message


def respond(**asked):
    if mode == "whole":
        return client.responses.parse(**asked, **common)
    with client.responses.stream(**asked, **common) as stream:
        return stream.get_final_response()


def chat():
    question = {"role": "user", "content": prompt}
    first = complete([question])
    (call,) = first.tool_calls
    text = Path(call.function.parsed_arguments.path).read_text()
    result = {"role": "tool", "tool_call_id": call.id, "content": text}
    return complete([question, first, result]).content


def responses():
    first = respond(input=prompt)
    call = first.output[-1]
    text = Path(call.parsed_arguments.path).read_text()
    result = {"type": "function_call_output", "call_id": call.call_id, "output": text}
    return respond(input=[result], previous_response_id=first.id).output_text


print(chat() if api == "chat" else responses())
