"""Turns a call's replies into the tensors that the responder sends."""

import json

import numpy as np

from ..api.errors import RequestError
from ..api.output import Update
from ..contracts import relay
from ..contracts.base import Arrays, Contract, Decoded


class Renderer:
    """Writes a call's replies in its contract."""

    def __init__(self, contract: Contract, wanted: set[str]) -> None:
        self._contract, self._wanted = contract, wanted
        self.decoded = Decoded([], lambda grid: {})
        self._held: Update | None = None

    def __call__(self, reply: relay.Emission) -> Arrays | RequestError | None:
        if not isinstance(reply, Update):
            return reply and reply.renamed(self.decoded.names)
        update, self._held = reply.after(self._held) if self._held else reply, None
        if not self.decoded.requests:
            return None
        outputs = (output for row in update.grid for output in row)
        silent = not any(each.text or each.reasoning or each.tool_calls for each in outputs)
        if self.decoded.text_only and silent and not update.final:
            self._held = update
            return None
        values = self.decoded.encode(update.grid)
        return self._contract.arrays({n: v for n, v in values.items() if n in self._wanted})


def render_relayed(reply: relay.Emission) -> Arrays:
    return {"text_output": np.array([[relay.pack_reply(reply)]], object)}


def render_names(names: list[str], reply: relay.Emission) -> Arrays:
    return {"text_output": np.array([[json.dumps(names)]], object)}


def render_health(reply: relay.Emission) -> Arrays | RequestError:
    """A failure is a plain Triton error, so that `curl --fail` works as a health check."""
    return reply if isinstance(reply, RequestError) else {"text_output": np.array([["ok"]], object)}
