"""Finds the parent of a Triton request's span."""

import json
from typing import Any

from ..contracts import relay
from ..contracts.base import Message
from ..tracing import CONTEXT_FIELDS, is_tracing


def parent_of(request: Any, message: Message) -> dict[str, str] | None:
    """On Triton's thread. None if the request gets no span, and empty if it starts a trace.

    A model sees no headers. It has the request's parameters, and Triton's own span if Triton traces.
    """
    parameters = message.parameters
    if not is_tracing() or parameters.get(relay.PARAMETER, relay.RUN) != relay.RUN:
        return None
    if "traceparent" not in parameters:
        parameters = json.loads(request.trace().get_context() or "{}")
    return {name: str(parameters[name]) for name in CONTEXT_FIELDS if parameters.get(name)}
