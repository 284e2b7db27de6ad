"""Processes that start at once, as forks of one that has imported torch and the engine."""

import multiprocessing

from triton_lm.executor.parallel import follower

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.support.forks", "transformers.models.llama.modeling_llama"])


class ForkedFollower:
    """Stands in for `start_follower`, and for the Popen that it returns."""

    def __init__(self, settings, model_dir, member):
        self._process = FORKS.Process(target=follower._follow, args=(settings, model_dir, member))
        self._process.start()
        self.kill = self._process.kill
        self.wait = self._process.join

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)
