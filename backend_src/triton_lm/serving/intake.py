"""Reads a Triton request and hands it to the source."""

import json
import logging
from functools import partial
from math import prod
from typing import Any

from ..contracts import relay
from ..contracts.base import Contract, Message
from ..errors import RequestError, describe_crash
from ..request import MAX_BAD_WORDS, MAX_ROWS, Request
from ..rules import choice
from .outboxes import NOTHING_MORE, Outboxes
from .rendering import Renderer, render_health, render_relayed
from .responder import Call, Responder
from .source import Emit, Source

log = logging.getLogger("triton_lm")

_MAX_STRINGS = MAX_ROWS * MAX_BAD_WORDS


def _refusal(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error.renamed({})  # a copy, whose traceback does not keep the request alive
    log.error("a request could not be read: %s", describe_crash(error))
    return RequestError("", f"the request could not be read ({type(error).__name__})", "INTERNAL")


class Intake:
    def __init__(
        self, contract: Contract, source: Source, responder: Responder, decoupled: bool
    ) -> None:
        self._contract, self._source, self._responder = contract, source, responder
        self._decoupled, self._outboxes = decoupled, Outboxes(responder)
        self._all_outputs = {tensor.name for tensor in contract.outputs}

    def take(self, request: Any) -> None:
        """Never raises, and sees to it that the request gets exactly one final response."""
        wanted = set(request.requested_output_names()) or self._all_outputs
        renderer = Renderer(self._contract, wanted)
        call = Call(request.get_response_sender(), renderer)
        try:
            message = self._read(request, wanted)
            if relay.PARAMETER in message.parameters:
                self._take_relayed(call, message)
                return
            renderer.decoded = self._contract.decode(message)
            name = request.request_id() and f"id {request.request_id()}"
            if renderer.decoded.requests:
                call.name = name
                self._submit(call, renderer.decoded.requests)
            else:
                self._stop(call, name)
        except Exception as error:
            self._responder.send(call, _refusal(error))

    def _read(self, request: Any, wanted: set[str]) -> Message:
        tensors = {}
        for tensor in request.inputs():
            # Triton unpacks strings one by one in Python.
            strings = any(
                t.name == tensor.name() and t.dtype == "STRING" for t in self._contract.inputs
            )
            if strings and (count := prod(tensor.shape())) > _MAX_STRINGS:
                raise RequestError(tensor.name(), f"has {count} items; the limit is {_MAX_STRINGS}")
            tensors[tensor.name()] = tensor.as_numpy()
        try:
            parameters = json.loads(request.parameters() or "{}")
        except ValueError:
            raise RequestError("parameters", "must be valid UTF-8 and finite numbers") from None
        return Message(
            tensors, parameters, frozenset(() if wanted == self._all_outputs else wanted)
        )

    def _submit(self, call: Call, requests: list[Request], emit: Emit | None = None) -> None:
        """From here on, the call ends through `emit`."""
        emit = emit or partial(self._responder.send, call)
        try:
            if requests[0].stream and not self._decoupled:
                raise RequestError("stream", "must be false: this model is not decoupled")
            call.cancel = self._source.submit(requests, emit)
        except Exception as error:
            emit(_refusal(error))
        else:
            self._responder.watch(call)

    def _stop(self, call: Call, name: str) -> None:
        call.counted = False
        self._responder.cancel_named(name)
        self._responder.send(call, NOTHING_MORE)

    def _take_relayed(self, call: Call, message: Message) -> None:
        verbs = choice(relay.GENERATE, relay.START, relay.PULL, relay.CANCEL, relay.HEALTH)
        verb = verbs(relay.PARAMETER, message.parameters[relay.PARAMETER])
        if verb == relay.HEALTH:
            call.counted, call.render = False, render_health
            self._source.check()
            self._responder.send(call, NOTHING_MORE)
            return
        call.render = render_relayed
        payload = message.tensors.get("text_input")
        if payload is None or payload.size != 1:
            raise RequestError("text_input", "must hold one relayed call")
        ticket, requests = relay.unpack_call(payload.item())
        if verb == relay.PULL:
            self._outboxes.pull(ticket, call)
        elif verb == relay.CANCEL or not requests:
            self._stop(call, ticket and f"ticket {ticket}")
        else:
            call.name = f"ticket {ticket}"
            emit = self._outboxes.emitter(ticket, call) if verb == relay.START else None
            self._submit(call, requests, emit)
            if self._decoupled:  # BLS holds only 32 requests that await their first response
                self._responder.send(call, None)
