"""Encodes images between steps. A request is scheduled once all of its images are done."""

from collections import OrderedDict, deque
from dataclasses import dataclass, field

from ..executor.embedded_prompt import EmbeddedPrompt, Span
from ..executor.interface import IMAGE_CACHE_BYTES, Encoding, Executor
from ..executor.step import Embedded
from .request import EngineRequest

_BUSY_SECONDS = 0.03  # of encoding between two steps
_IDLE_SECONDS = 0.2  # without steps, it pauses only so that the engine reads its messages


@dataclass
class _Job:
    request: EngineRequest
    salt: bytes  # only requests with the same one share vectors
    spans: list[Span] = field(default_factory=list)  # of the images that are done

    @property
    def is_done(self) -> bool:
        return len(self.spans) == len(self.request.images)

    @property
    def key(self) -> tuple[bytes, bytes]:
        """Of its next image."""
        return self.salt, self.request.images[len(self.spans)].image.digest

    def add(self, embedded: Embedded) -> None:
        start, image = self.request.images[len(self.spans)]
        self.spans.append(Span(start, image.digest, embedded))


class ImageQueue:
    """One image is encoded at a time, which bounds the memory. Requests take turns."""

    def __init__(self, executor: Executor, keeps_vectors: bool) -> None:
        self.num_encoded = 0
        self._executor = executor
        self._jobs: deque[_Job] = deque()
        self._encoding: Encoding | None = None  # of the first job's next image
        self._done: list[EngineRequest] = []
        self._cache: OrderedDict[tuple[bytes, bytes], Embedded] = OrderedDict()  # oldest first
        self._free_bytes = IMAGE_CACHE_BYTES if keeps_vectors else 0

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def current(self) -> EngineRequest:
        return self._jobs[0].request

    def add(self, request: EngineRequest, salt: bytes) -> None:
        self._enqueue(_Job(request, salt))

    def remove(self, request_id: int) -> None:
        if self._jobs and self.current.id == request_id:
            self._encoding = None
        self._jobs = deque(job for job in self._jobs if job.request.id != request_id)
        self._done = [request for request in self._done if request.id != request_id]

    def advance(self, has_steps: bool) -> None:
        """Encode for a moment. An error that it raises is the `current` request's."""
        job = self._jobs[0]
        if self._encoding is None:
            image = job.request.images[len(job.spans)].image
            self._encoding = self._executor.encode(image, job.request.lora)
        embedded = self._encoding(_BUSY_SECONDS if has_steps else _IDLE_SECONDS)
        if embedded is None:
            return
        self._encoding = None
        self.num_encoded += 1
        self._remember(job.key, embedded)
        job.add(embedded)
        self._jobs.rotate(-1)
        for _ in range(len(self._jobs)):  # others may have waited for the same image
            self._enqueue(self._jobs.popleft())

    def take_done(self) -> list[EngineRequest]:
        """The requests that now have `embedded` in place of their `images`."""
        done = self._done
        self._done = []
        return done

    def _enqueue(self, job: _Job) -> None:
        while not job.is_done and job.key in self._cache:
            self._cache.move_to_end(job.key)
            job.add(self._cache[job.key])
        if not job.is_done:
            self._jobs.append(job)
            return
        job.request.embedded = EmbeddedPrompt(job.spans)
        job.request.images = []
        self._done.append(job.request)

    def _remember(self, key: tuple[bytes, bytes], embedded: Embedded) -> None:
        self._cache[key] = embedded
        self._free_bytes -= embedded.vectors.nbytes
        while self._free_bytes < 0:
            _, oldest = self._cache.popitem(last=False)
            self._free_bytes += oldest.vectors.nbytes
