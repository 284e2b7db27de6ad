"""Fills in what a request leaves to the checkpoint's generation config, as `generate` would.

A request's `inherits` lists what may be filled in. A default gives way wherever it would make a
valid request fail.
"""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..api.generation_config import DEFAULT_TOP_K
from ..api.request import MAX_BEAMS, Ids, Request, Sampling
from ..engine.token_rules import Ngrams, TokenRules

_LOWEST_TEMPERATURE = 1e-5  # below it, dividing would overflow and the choice is greedy anyway


class CheckpointDefaults:
    def __init__(self, config: Mapping[str, Any], vocab_size: int) -> None:
        """The config has no value that is None."""
        self._config = config
        self._vocab_size = vocab_size

    def with_search(self, requests: Sequence[Request]) -> list[Request]:
        """A call's rows with their beams and numbers of answers, which the queue has to count."""
        rows = [copy.copy(request) for request in requests]
        count = self._default_count(requests)
        for row in rows:
            if count > 1:
                row.num_return_sequences = count
            if (width := self._default_width(row)) > 1:
                row.num_return_sequences = row.num_outputs  # an unset one would be every beam
                row.beam_width = width
            if row.beam_width > 1:
                for name in {"length_penalty", "early_stopping"} & {*row.inherits}:
                    setattr(row, name, self._config.get(name, getattr(row, name)))
        return rows

    def _default_count(self, requests: Sequence[Request]) -> int:
        """The rows of a call have one shape, so all of them get the config's count, or none."""
        count = self._whole("num_return_sequences")
        inherits = all({"num_return_sequences", "beam_width"} <= {*r.inherits} for r in requests)
        if count <= 1 or not inherits:
            return 1
        differ = (self.sampling(r).temperature or self._default_width(r) > 1 for r in requests)
        return count if all(differ) else 1

    def _default_width(self, request: Request) -> int:
        width = self._whole("num_beams")
        if width <= 1 or "beam_width" not in request.inherits:
            return 1
        clashes = (
            request.stream,
            self.sampling(request).temperature,
            request.is_guided,
            request.token_healing,
            request.return_hidden_states,
            request.max_tokens == 0,
            request.num_outputs > MAX_BEAMS,
        )
        return 1 if any(clashes) else max(width, request.num_outputs)

    def sampling(self, request: Request) -> Sampling:
        given = {n: v for n in Sampling._fields if (v := getattr(request, n)) is not None}
        config_samples = self._config.get("do_sample", False)
        configured = request.do_sample or config_samples
        if request.beam_width > 1 or request.do_sample is False or not (given or configured):
            return Sampling()
        values = {"temperature": 1.0, **(self._config if configured else {}), **given}
        if config_samples and "top_k" in request.inherits:
            values.setdefault("top_k", DEFAULT_TOP_K)
        if values["temperature"] < _LOWEST_TEMPERATURE or values.get("top_k") == 1:
            return Sampling()
        if not 0 < values.get("top_k", 0) < self._vocab_size:
            values["top_k"] = 0
        return Sampling(**{name: values[name] for name in Sampling._fields if values.get(name)})

    def max_tokens(self, request: Request, decoder_prompt_length: int) -> int | None:
        """None if the config states no length, or one that the prompt has already reached."""
        if "max_tokens" not in request.inherits:
            return None
        count = self._whole("max_new_tokens") or self._whole("max_length") - decoder_prompt_length
        return count if count > 0 else None

    def stop_words(self, request: Request) -> tuple[str, ...]:
        if request.stop_words or "stop_words" not in request.inherits or request.is_guided:
            return request.stop_words
        words = self._config.get("stop_strings", ())
        return (words,) if isinstance(words, str) else tuple(words)

    def forces_tokens(self, request: Request) -> bool:
        return "forced_tokens" in request.inherits and not request.is_guided

    def token_rules(
        self, request: Request, prompt: list[int], decoder_prompt: list[int], eos_ids: Ids
    ) -> TokenRules:
        """The two prompts differ only for an encoder-decoder."""
        # A guide decides alone what may come: with other rules it could be left with no token.
        inherits = () if request.is_guided else request.inherits
        rules = TokenRules()
        size = request.no_repeat_ngram_size
        if not size and "no_repeat_ngram_size" in inherits:
            size = self._whole("no_repeat_ngram_size")
        if size > 0:
            rules.no_repeat = Ngrams(size, [] if request.input_embeddings else decoder_prompt)
        if "min_tokens" in inherits and not request.ignore_eos:
            min_length = self._whole("min_length")
            if "min_new_tokens" in self._config:
                min_length = len(decoder_prompt) + self._whole("min_new_tokens")
            if min_length > len(decoder_prompt):
                rules.min_length = min_length
                rules.eos_ids = self._in_vocabulary(eos_ids)
        if self.forces_tokens(request):
            self._add_forced_tokens(rules, request, decoder_prompt)
        if "token_biases" in inherits:
            self._add_biases(rules, request, prompt, decoder_prompt)
        return rules

    def _add_forced_tokens(
        self, rules: TokenRules, request: Request, decoder_prompt: list[int]
    ) -> None:
        if len(decoder_prompt) == 1:
            rules.forced_bos = self._ids("forced_bos_token_id")
        if request.end_id is None and not request.ignore_eos:
            rules.forced_eos = self._ids("forced_eos_token_id")

    def _add_biases(
        self, rules: TokenRules, request: Request, prompt: list[int], decoder_prompt: list[int]
    ) -> None:
        if (size := self._whole("encoder_no_repeat_ngram_size")) > 0:
            rules.encoder_no_repeat = Ngrams(size, [] if request.input_embeddings else prompt)
        if suppressed := self._ids("begin_suppress_tokens"):
            rules.begin_suppress = suppressed
            rules.begin = len(decoder_prompt) + bool(rules.forced_bos)
        for ids, amount in self._config.get("sequence_bias", ()):
            if self._in_vocabulary(ids[-1:]) and ids[-1] not in (request.logit_bias or ()):
                rules.sequence_bias[tuple(ids)] = amount
        rules.renormalize = request.beam_width > 1 and bool(self._config.get("renormalize_logits"))

    def _whole(self, name: str) -> int:
        """0 if it is unset. Some configs write whole numbers as floats."""
        return int(self._config.get(name, 0))

    def _ids(self, name: str) -> Ids:
        value = self._config.get(name, [])
        return self._in_vocabulary(value if isinstance(value, list) else [value])

    def _in_vocabulary(self, ids: Iterable[int]) -> Ids:
        return tuple(token for token in ids if 0 <= token < self._vocab_size)
