"""Reads a Triton request and hands it to the source. Triton's thread does only what is quick."""

import json
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from math import prod
from typing import Any

from ..api.errors import RequestError, as_request_error
from ..api.request import MAX_BAD_WORDS, MAX_ROWS, Request
from ..api.rules import choice
from ..contracts import relay
from ..contracts.base import Contract, Message
from .lanes import SMALL, Lanes
from .outboxes import NOTHING_MORE, Outboxes
from .peers import Peers
from .renderer import Renderer, render_health, render_names, render_relayed
from .request_ids import RequestIds
from .responder import Call, Responder
from .router import Router, in_background
from .source import Emit, Source, cancelled, unloading

_MAX_STRINGS = MAX_ROWS * MAX_BAD_WORDS
_MAX_UNREAD_BYTES = 256 << 20  # of large requests that wait for a lane
_verb = choice(relay.GENERATE, relay.START, relay.PULL, relay.CANCEL, relay.HEALTH)


def _text_of(message: Message) -> list[bytes]:
    return list(message.tensors["text_input"].flat) if "text_input" in message.tensors else []


class Intake:
    def __init__(
        self,
        contract: Contract,
        source: Source,
        check_health: Callable[[], None],
        responder: Responder,
        peers: Peers,
        decoupled: bool,
        version: str,
        loras: list[str],
    ) -> None:
        self._loras = loras
        self._contract, self._source, self._responder = contract, source, responder
        self._check_health, self._decoupled = check_health, decoupled
        self._request_ids = RequestIds(peers, version)
        self._outboxes, self._lanes = Outboxes(), Lanes()
        self._router = Router(peers, responder, self._outboxes)
        self._all_outputs = {tensor.name for tensor in contract.outputs}
        self._lock, self._unread_bytes = threading.Lock(), 0

    def take(self, request: Any) -> None:
        """Never raises, and sees to it that the request gets exactly one final response."""
        wanted = set(request.requested_output_names()) or self._all_outputs
        renderer = Renderer(self._contract, wanted)
        call = Call(request.get_response_sender(), renderer)
        try:
            message = self._read(request, wanted)
            if relay.PARAMETER in message.parameters:
                verb = _verb(relay.PARAMETER, message.parameters[relay.PARAMETER])
                if verb == relay.HEALTH and _text_of(message) == [relay.LIST_LORAS]:
                    call.counted, call.render = False, partial(render_names, self._loras)
                    self._responder.send(call, NOTHING_MORE)
                    return
                if verb == relay.HEALTH:
                    call.counted, call.render = False, render_health
                    in_background(partial(self._guarded, call, partial(self._report_health, call)))
                    return
                call.render, call.forwarded = render_relayed, verb != relay.GENERATE
                handle = partial(self._take_relayed, call, message, verb)
            else:
                if request_id := request.request_id():
                    self._request_ids.add(call, request_id)
                handle = partial(self._take_direct, call, message, renderer)
            if (size := message.size()) <= SMALL:
                handle()
            else:
                self._defer(call, handle, size)
        except Exception as error:
            self._responder.send(call, as_request_error(error))

    def close(self) -> None:
        self._lanes.close()

    def _read(self, request: Any, wanted: set[str]) -> Message:
        tensors = {}
        for tensor in request.inputs():
            # Triton unpacks strings one by one in Python.
            strings = any(
                t.name == tensor.name() and t.dtype == "STRING" for t in self._contract.inputs
            )
            if strings and (count := prod(tensor.shape())) > _MAX_STRINGS:
                raise RequestError(tensor.name(), f"has {count} items; the limit is {_MAX_STRINGS}")
            tensors[tensor.name()] = tensor.as_numpy().copy()  # Triton's lasts only for `execute`
        try:
            parameters = json.loads(request.parameters() or "{}")
        except ValueError:
            raise RequestError("parameters", "must be valid UTF-8 and finite numbers") from None
        return Message(
            tensors, parameters, frozenset(() if wanted == self._all_outputs else wanted)
        )

    def _defer(self, call: Call, handle: Callable[[], None], size: int) -> None:
        def run() -> None:
            with self._lock:
                self._unread_bytes -= size
            if call.cancelled:
                raise cancelled()
            handle()

        def end_if_dropped(future: Future[None]) -> None:
            if future.cancelled():  # by `close`
                self._responder.send(call, unloading())

        with self._lock:
            if self._unread_bytes and self._unread_bytes + size > _MAX_UNREAD_BYTES:
                problem = f"{_MAX_UNREAD_BYTES >> 20} MiB of requests wait to be read; retry later"
                raise RequestError("max_queue", f"the queue is full: {problem}", "UNAVAILABLE")
            self._unread_bytes += size
        self._responder.watch(call, None)
        self._lanes.submit(partial(self._guarded, call, run), size).add_done_callback(
            end_if_dropped
        )

    def _guarded(self, call: Call, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._responder.send(call, as_request_error(error))

    def _report_health(self, call: Call) -> None:
        self._check_health()
        self._responder.send(call, NOTHING_MORE)

    def _take_direct(self, call: Call, message: Message, renderer: Renderer) -> None:
        renderer.decoded = self._contract.decode(message)
        if renderer.decoded.requests:
            self._submit(call, renderer.decoded.requests, partial(self._responder.send, call))
        else:
            call.counted = False
            in_background(partial(self._guarded, call, partial(self._stop_by_id, call)))

    def _stop_by_id(self, stop: Call) -> None:
        self._stop(stop, self._request_ids.target_of(stop))

    def _take_relayed(self, call: Call, message: Message, verb: str) -> None:
        payload = message.tensors.get("text_input")
        if payload is None or payload.size != 1:
            raise RequestError("text_input", "must hold one relayed call")
        ticket, requests = relay.unpack_call(payload.item())
        if verb == relay.PULL:
            self._router.pull(ticket, call)
            return
        if verb == relay.CANCEL or not requests:
            self._stop(call, ticket and f"ticket {ticket}")
            return
        call.name, send = f"ticket {ticket}", partial(self._responder.send, call)
        if not self._decoupled:  # which allows one response, so no acknowledgement
            self._submit(call, requests, lambda reply: send(reply) if reply else None)
        elif verb == relay.START:
            self._submit(call, requests, self._outboxes.emitter(ticket, send))
            send(None)  # at once: BLS holds only 32 requests that await their first response
        else:  # acknowledged by the engine after its checks, so a refusal can set an HTTP status
            self._submit(call, requests, send)

    def _submit(self, call: Call, requests: list[Request], emit: Emit) -> None:
        """From here on, the call ends through `emit`."""
        try:
            if requests[0].stream and not self._decoupled:
                raise RequestError("stream", "must be false: this model is not decoupled")
            cancel = self._source.submit(requests, emit)
        except Exception as error:
            emit(as_request_error(error))
        else:
            self._responder.watch(call, cancel)

    def _stop(self, call: Call, name: str) -> None:
        call.counted = False
        self._router.cancel(name)
        self._responder.send(call, NOTHING_MORE)
