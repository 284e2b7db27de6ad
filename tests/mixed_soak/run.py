"""Sends the requests, causes the faults, and keeps count. Nothing that goes wrong stops it."""

import asyncio
import math
import random
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from itertools import accumulate

import psutil

from tests.support.server import eventually

from . import processes
from .routes import Failed, connected

ALLOWED_GROWTH = 15  # MB in any one process, over the second half
KILLED = "plain"  # a forwarding model and the graph depend on it too
RELOADED = ("hybrid", "embedder", "plain", "vision", "drafted", "seq2seq", "reranker")
_PATIENCE = 120  # seconds, after which a request has no ending
_UNLOAD_SECONDS = 20
_GAUGES = ("requests_running", "requests_waiting", "kv_cache_usage")


def is_same(answer, solo):
    """Floats may differ by the rounding that another batch brings."""
    if answer == solo:
        return True
    if isinstance(answer, list) and isinstance(solo, list):
        return len(answer) == len(solo) and all(map(is_same, answer, solo))
    return isinstance(answer, float) and math.isclose(answer, solo, abs_tol=1e-3)


class Soak:
    def __init__(self, server, gateway, stamps, cases, options):
        self._server = server
        self._gateway = gateway
        self._stamps = stamps
        self._cases = cases
        self._options = options
        self._rng = random.Random(0)
        self._outage = (math.inf, math.inf)  # from the kill until the model is back
        self._sent = 0
        self._started = time.monotonic()
        self._endings = defaultdict(Counter)  # by kind of request
        self._routes = Counter()
        self._memory = defaultdict(list)  # by process: at half time, three quarters, and the end
        self.problems = Counter()

    async def run(self):
        async with connected(self._server.target) as self._client:
            self._cases = [case for case in self._cases if await self._send_alone(case)]
            self._say(f"{len(self._cases)} requests have run alone")
            self._started = time.monotonic()
            progress = asyncio.create_task(self._show_progress())
            # A reload starts new processes, so memory is measured once the faults are over.
            faults = asyncio.create_task(asyncio.to_thread(self._cause_faults))
            for share in (0.5, 0.75, 1):
                await self._send_until(share, faults)
                await asyncio.to_thread(self._measure)
            progress.cancel()
        self._summarize()

    async def _send(self, case):
        """Its ending, and its answer or error."""
        try:
            async with asyncio.timeout(_PATIENCE):
                answer = await case.send(self._client, *case.arguments)
        except Failed as error:
            return "invalid" if error.is_invalid else "failed", str(error)
        except TimeoutError:
            return "no ending", f"after {_PATIENCE} s"
        except Exception as error:
            return "broken", repr(error)
        return "cancelled" if answer is None else "answered", answer

    async def _send_alone(self, case):
        ending, case.solo = await self._send(case)
        if ending != case.ending:
            self._note(f"{case.kind} by {case.route}, alone: {ending}", case.solo)
        return ending == case.ending

    async def _send_among_others(self, case):
        sent_at = time.monotonic()
        ending, answer = await self._send(case)
        killed_at, back_at = self._outage
        is_hit = case.engine == KILLED and killed_at < time.monotonic() and sent_at < back_at
        if ending == case.ending == "answered" and not is_same(answer, case.solo):
            ending = "crossed"
            answer = f"{answer!s:.150} for {case.solo!s:.150}"
        # Triton's /generate gives every error the status 400.
        if is_hit and ending != case.ending and ending in ("failed", "invalid"):
            ending = "engine dead"
        elif ending != case.ending:
            self._note(f"{case.kind} by {case.route}: {ending}", answer)
        self._endings[case.kind][ending] += 1
        self._routes[case.route] += 1

    async def _send_until(self, share, faults):
        """Until that share of the requests or of the time is over, and the faults are too."""
        weights = list(accumulate(case.weight for case in self._cases))
        options = self._options
        least = self._sent + options.requests // 8  # even if the faults took most of the run

        def is_done():
            has_sent_all = self._sent >= max(least, share * options.requests)
            is_late = time.monotonic() - self._started > share * options.seconds
            return faults.done() and (has_sent_all or is_late)

        async def client():
            while not is_done():
                self._sent += 1
                (case,) = self._rng.choices(self._cases, cum_weights=weights)
                await self._send_among_others(case)

        await asyncio.gather(*(client() for _ in range(options.clients)))

    def _cause_faults(self):
        eventually(lambda: self._sent > self._options.clients * 2, _PATIENCE * 3)
        with self._step(f"killing and reloading {KILLED}"):
            self._outage = (time.monotonic(), math.inf)
            self._server.engine_of(KILLED).kill()
            try:
                self._reload(KILLED)
            finally:
                self._outage = (self._outage[0], time.monotonic())
        for number in range(self._options.reloads):
            model = RELOADED[number % len(RELOADED)]
            with self._step(f"reloading {model}"):
                self._reload(model)

    def _reload(self, model):
        old = max(self._server.stubs(model), key=psutil.Process.create_time)
        self._stamps[model]()
        self._server.grpc.load_model(model, client_timeout=_PATIENCE * 2)
        if psutil.wait_procs([old], _UNLOAD_SECONDS)[1]:
            self._note(f"Triton kept the old stub of {model}", f"for over {_UNLOAD_SECONDS} s")

    def _measure(self):
        def is_busy(model):
            return any(any(self._server.series(gauge, model)) for gauge in _GAUGES)

        with self._step("waiting for every queue and cache to empty"):
            time.sleep(0.6)  # two exports of the metrics
            eventually(lambda: not any(map(is_busy, self._stamps)), 20)
        with self._step("measuring memory"):
            for name, process in processes.by_name(self._server, self._gateway).items():
                seconds = sum(process.cpu_times()[:2])
                self._memory[name].append((processes.megabytes(process), seconds))

    @contextmanager
    def _step(self, what):
        self._say(what)
        try:
            yield
        except Exception as error:
            self._note(f"{what} failed", repr(error))

    def _note(self, problem, example):
        self.problems[problem] += 1
        if self.problems[problem] <= 2:
            self._say(f"PROBLEM {problem}: {example!s:.400}")

    def _say(self, text):
        print(f"{time.monotonic() - self._started:5.0f} s  {text}", flush=True)

    async def _show_progress(self):
        while True:
            before = self._routes.total()
            await asyncio.sleep(15)
            ended = self._routes.total()
            rate = (ended - before) / 15
            self._say(f"{ended:,} ended, {rate:.0f} a second, {self.problems.total()} problems")

    def _summarize(self):
        seconds = time.monotonic() - self._started
        print(f"\n{'process':34}MB at 1/2     3/4     end  growth  CPU s in the second half")
        for name, samples in sorted(self._memory.items()):
            sizes, times = zip(*samples, strict=True)
            growth = sizes[-1] - sizes[0]
            cells = "".join(f"{size:8.1f}" for size in (*sizes, growth))
            print(f"{name:35}{cells}{times[-1] - times[0]:8.1f}")
            # Triton keeps memory for each gRPC chunk that it has sent, which is not ours to free.
            if growth > ALLOWED_GROWTH and name != processes.TRITON:
                self.problems[f"{name} grew by {growth:.0f} MB"] += 1
        print()
        for kind, endings in sorted(self._endings.items()):
            print(f"{kind:16}{_listed(endings)}")
        print(f"\n{_listed(self._routes)}")
        ended = self._routes.total()
        print(f"{ended:,} requests in {seconds:.0f} s, {ended / seconds:.0f} a second")
        if not any(endings["engine dead"] for endings in self._endings.values()):
            self.problems["no request met the killed engine"] += 1


def _listed(counts):
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
