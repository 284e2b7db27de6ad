"""Who may read the metrics. They show what every user does, so no user's key opens them."""

from collections.abc import Awaitable, Callable

from fastapi import Request as Http

from ..errors import Refusal
from ..key import Keys, api_key

METRICS_KEY_VARIABLE = "TRITON_LM_METRICS_KEY"


def metrics_guard(users: Keys) -> Callable[[Http], Awaitable[None]]:
    """Without a key of its own, a route is open only if the whole gateway is."""
    readers = Keys(api_key(METRICS_KEY_VARIABLE))

    async def guard(http: Http) -> None:
        if users.source and not readers.source:
            remedy = f"set {METRICS_KEY_VARIABLE} for the gateway, and send that key"
            raise Refusal(403, f"the metrics are closed; {remedy}")
        if not readers.identify(http.headers):
            remedy = f"send the key in {METRICS_KEY_VARIABLE} as a Bearer token"
            raise Refusal(401, remedy, code="invalid_api_key")

    return guard
