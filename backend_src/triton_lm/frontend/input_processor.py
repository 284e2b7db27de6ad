"""Resolves a request against one checkpoint: its tokenizer, limits and generation config."""

import copy
import itertools
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from ..api.errors import RequestError
from ..api.generation_config import usable_config
from ..api.loras import ChatStyle, Templates
from ..api.output import Output, Token
from ..api.request import MAX_PROMPT_BYTES, Request
from ..api.settings import Settings
from ..checkpoint.lora_folder import LoraFolder
from ..checkpoint.tokenizer import LoadedTokenizer, PortableTokenizer
from ..engine.request import BeamParams, EngineRequest, PenaltyParams
from ..engine.text_tools import TextTools
from ..engine.token_rules import TokenRules
from ..executor.embedded_prompt import whole_prompt
from ..executor.interface import NO_VECTORS, ExecutorInfo, VectorSupport
from ..images.processed import ProcessedImage, PromptImage
from ..text.chat import Chat
from ..text.completion import TextOptions
from ..text.guides import Grammar, GrammarWriter
from ..text.healing import Healer
from ..text.held_calls import can_hold, tightest_grammar
from ..text.images import ImageMarkup
from ..text.prompts import Prompt, PromptEncoder
from ..text.replies.grammar import ReplyGrammar
from ..text.replies.markup import Markup
from ..text.replies.parser import ReplyShape
from ..text.vocabulary import Vocabulary
from .defaults import CheckpointDefaults
from .dialects import Dialects, Format
from .stops import Stops
from .vectors import check_hidden_states, stand_in_prompt

DEFAULT_MAX_TOKENS = 256
PROMPT_BYTES_PER_TOKEN = 32  # real text has about 4; more than this is refused untokenized

Images = Sequence[ProcessedImage]  # those of one request


class ProcessedRequest(NamedTuple):
    request: Request
    engine: EngineRequest
    text: TextOptions


class InputProcessor:
    def __init__(
        self,
        tokenizer: Any,
        generation_config: Mapping[str, Any],
        vocab_size: int,
        context: int,
        encoder_decoder: bool,
        special_tokens_in_messages: bool = False,
        tool_format: str = "auto",
        loras: Mapping[str, ChatStyle] | None = None,
        image_markup: ImageMarkup | None = None,
        vectors: VectorSupport = NO_VECTORS,
        lora_folder: LoraFolder | None = None,
    ) -> None:
        self._vectors = vectors
        self.vocabulary = Vocabulary(tokenizer)
        self.vocab_size = vocab_size
        self.context = context
        self._portable_tokenizer = PortableTokenizer(tokenizer)
        self._ids = itertools.count(1)
        self._config = {
            name: value for name, value in generation_config.items() if value is not None
        }
        self.defaults = CheckpointDefaults(self._config, vocab_size)
        self._encoder_decoder = encoder_decoder
        max_bytes = min(MAX_PROMPT_BYTES, max(64 << 10, PROMPT_BYTES_PER_TOKEN * context))
        self._healer = Healer(tokenizer, self.vocabulary, vocab_size)

        def make_format(templates: Templates) -> Format:
            chat = Chat(tokenizer, special_tokens_in_messages, templates, tool_format, image_markup)
            return Format(
                PromptEncoder(tokenizer, chat, self._healer, max_bytes, image_markup),
                Markup(tokenizer, chat.template, self.vocabulary, tool_format),
                chat.template.lists_tools,
            )

        image_templates = image_markup.templates if image_markup else ""
        self.dialects = Dialects(
            tokenizer, vocab_size, loras or {}, image_templates, make_format, lora_folder
        )
        self.prompts = self.dialects.base.prompts
        self.markup = self.dialects.base.markup
        self._bos = self._config.get("bos_token_id", tokenizer.bos_token_id)
        self._stops = Stops(tokenizer, self._config, self.vocabulary, vocab_size, self.dialects)
        self.eos_ids = self._stops.eos_ids
        self._grammars = GrammarWriter(tokenizer, vocab_size, self.eos_ids)
        self._held_grammar = lru_cache(maxsize=64)(partial(tightest_grammar, self._grammars.write))

    def is_guided(self, request: Request) -> bool:
        return request.is_guided or self._holds_calls(request)

    def process_call(
        self, requests: list[Request], images: Sequence[Images] = ()
    ) -> list[ProcessedRequest]:
        """For the rows that `defaults.with_search` gives, and the processed images of each."""
        rows = list(map(self.process, requests, images or itertools.repeat(())))
        for row in rows:
            row.engine.call_id = rows[0].engine.id
        check_hidden_states([row.engine for row in rows], self._vectors)
        return rows

    def process(self, request: Request, images: Images = ()) -> ProcessedRequest:
        request.check_beam_settings()
        request = copy.copy(request)
        request.holds_calls = self._holds_calls(request)
        request.stop_words = self.defaults.stop_words(request)
        dialect = self.dialects.of(request)
        prompt = self._prompt(request, images)
        max_tokens = self._max_tokens(request, len(prompt.ids))
        only_scores = max_tokens == 0 and not request.return_hidden_states
        scores_prompt = request.return_prompt_log_probs or only_scores
        if scores_prompt and self._encoder_decoder:
            name = "return_prompt_log_probs" if max_tokens else "max_tokens"
            raise RequestError(name, "an encoder-decoder gives no probabilities for its prompt")
        reply, frame = self.dialects.format(request).markup.read(request, prompt.text or "")
        text = self._text_options(request, prompt, reply)
        vectors = request.input_embeddings
        # Stand-ins must not be read as the text before the answer.
        shown = replace(text, prompt=[]) if vectors else text
        engine = EngineRequest(
            id=next(self._ids),
            prompt=text.prompt,
            encoder_prompt=prompt.ids if self._encoder_decoder else [],
            images=[PromptImage(span.start, images[span.number]) for span in prompt.spans],
            embedded=whole_prompt(vectors.array) if vectors else None,
            has_prompt_ids=not vectors,
            num_outputs=request.num_outputs,
            lora=dialect.lora,
            folder_lora=dialect.folder_lora,
            lora_name=request.lora_name,
            cache_salt=request.cache_salt,
            prompt_field=request.prompt_field,
            eos_ids=text.eos_ids,
            min_tokens=request.min_tokens,
            max_tokens=max_tokens,
            has_default_length=request.max_tokens is None or request.clip_max_tokens,
            sampling=self.defaults.sampling(request),
            seed=secrets.randbits(64) if request.seed is None else request.seed,
            penalties=self._penalties(request),
            rules=self._token_rules(request, prompt, text),
            beams=_beam_params(request, shown),
            grammar=self._grammar(request, frame),
            guide=self._healer.guide(prompt.healed),
            scores_prompt=scores_prompt,
            num_top_log_probs=request.num_top_log_probs,
            with_ranks=request.describe_tokens,
            with_hidden_states=request.return_hidden_states,
        )
        return ProcessedRequest(request, engine, shown)

    def text_tools(self) -> TextTools:
        return TextTools(self._portable_tokenizer.get, self.vocab_size, self.eos_ids)

    def _prompt(self, request: Request, images: Images) -> Prompt:
        if request.input_embeddings:
            return stand_in_prompt(request.input_embeddings, self._vectors)
        if request.token_healing and self._encoder_decoder:
            raise RequestError("token_healing", "an encoder-decoder does not continue its prompt")
        encoder = self.dialects.format(request).prompts
        prompt = encoder.encode(request, self._most_prompt_tokens(request), images)
        if not prompt.ids:
            if self._bos is None:
                problem = "is empty, and this checkpoint has no BOS token to start from"
                raise RequestError(request.prompt_field, problem)
            prompt.ids.append(self._bos)
        self._stops.check_ids(request.prompt_field, prompt.ids)
        return prompt

    def _text_options(
        self, request: Request, prompt: Prompt, reply: ReplyShape | None
    ) -> TextOptions:
        echo = "" if request.exclude_input_in_output else prompt.text
        if echo is None:
            echo = self.vocabulary.join(prompt.ids).decode(errors="ignore")
        shown = reply.syntax.markup if reply else {}
        if not request.skip_special_tokens:
            shown = self.vocabulary.special_names
        eos_ids = self._stops.stop_ids(request)
        stop_words, stand_ins = self._stops.stop_words(request, shown.keys() - eos_ids)
        end_ids = (request.end_id, *self.eos_ids, 0)
        return TextOptions(
            prompt=self._decoder_start(request) if self._encoder_decoder else prompt.ids,
            num_input_tokens=len(prompt.ids),
            healed=prompt.healed,
            truncated=prompt.truncated,
            echo=echo,
            describes_tokens=request.describe_tokens,
            end_id=next(token for token in end_ids if token is not None and token >= 0),
            eos_ids=eos_ids,
            min_tokens=request.min_tokens,
            stop_words=stop_words,
            stop_sequences=request.stop_sequences,
            min_indent=request.min_indent,
            line_stop_seconds=request.line_stop_seconds,
            shown=shown,
            stand_ins=stand_ins,
            reply=reply,
            streams_calls=request.stream and request.stream_calls,
            hidden_size=self._vectors.hidden_size if request.return_hidden_states else 0,
        )

    def _penalties(self, request: Request) -> PenaltyParams | None:
        repetition = request.repetition_penalty
        if repetition is None:
            repetition = self._config.get("repetition_penalty")
        penalties = PenaltyParams(
            max(repetition or 1.0, 1e-6), request.presence_penalty, request.frequency_penalty
        )
        return None if penalties == (1, 0, 0) else penalties

    def _token_rules(
        self, request: Request, prompt: Prompt, text: TextOptions
    ) -> TokenRules | None:
        rules = self.defaults.token_rules(
            request, prompt.ids, text.prompt, self._stops.end_ids(request)
        )
        rules.logit_bias = request.logit_bias or {}
        self._stops.check_ids("logit_bias", rules.logit_bias)
        rules.bad_words = self._stops.banned(request)
        if request.min_tokens:
            rules.stop_ids = tuple(text.eos_ids)
            rules.first_stop = len(text.prompt) + request.min_tokens
        return None if rules == TokenRules() else rules

    def tokenize(self, request: Request, images: Images = ()) -> Output:
        """The answer to `tokenize_only`: a prompt's ids, or the text of a prompt of ids."""
        prompt = self.dialects.format(request).prompts.encode(request, images=images)
        vocabulary = self.vocabulary
        output = Output(len(prompt.ids), finish_reason="stop", context=self.context)
        self._stops.check_ids(request.prompt_field, prompt.ids)
        if prompt.text is None:
            output.text = vocabulary.decode(prompt.ids)
        else:
            output.prompt = list(map(Token, prompt.ids))
        if request.describe_tokens:
            output.pieces = {token: vocabulary.piece(token) for token in prompt.ids}
        return output

    def _decoder_start(self, request: Request) -> list[int]:
        start = self._config.get("decoder_start_token_id", self._bos)
        # BART and its kin need a fixed token after the start. It is output, or else prompt.
        forced = self._config.get("forced_bos_token_id")
        is_output = self.defaults.forces_tokens(request)
        return [start] if forced is None or is_output else [start, forced]

    def _holds_calls(self, request: Request) -> bool:
        is_known = self.dialects.knows(request)
        return is_known and not self.dialects.format(request).lists_tools and can_hold(request)

    def _grammar(self, request: Request, frame: ReplyGrammar | None) -> Grammar | None:
        if request.holds_calls and frame:
            return self._held_grammar(frame)
        if not request.is_guided:
            return None
        guide = request.guided_decoding_guide_type, request.guided_decoding_guide
        return self._grammars.write(*guide, frame)

    def _most_prompt_tokens(self, request: Request) -> int | None:
        if request.truncate_prompt_tokens != -1:
            return request.truncate_prompt_tokens
        if self._encoder_decoder:
            return self.context
        wanted = request.max_tokens
        if wanted is None:
            default = self.defaults.max_tokens(request, self.context) or DEFAULT_MAX_TOKENS
            wanted = max(request.min_tokens, min(default, self.context // 2))
        return max(1, self.context - wanted)

    def _max_tokens(self, request: Request, num_prompt: int) -> int:
        # An encoder's prompt has a context of its own.
        taken = len(self._decoder_start(request)) if self._encoder_decoder else num_prompt
        room = self.context - taken
        wanted = request.max_tokens
        if wanted is None:
            default = self.defaults.max_tokens(request, taken) or DEFAULT_MAX_TOKENS
            default = room if request.fill_context else min(default, room)
            wanted = max(1, default, request.min_tokens)
        elif request.clip_max_tokens:
            wanted = min(wanted, max(1, room))
        if wanted > room or num_prompt > self.context:
            name = (
                "min_tokens" if request.max_tokens is None and request.min_tokens else "max_tokens"
            )
            is_unset = request.max_tokens is None and not request.min_tokens
            total = f"{num_prompt} prompt tokens plus " + (
                "an answer" if is_unset else f"{name} {wanted}"
            )
            raise RequestError(
                name if num_prompt < self.context else request.prompt_field,
                f"{total} exceed the context of {self.context} tokens",
                "TOO_LONG",
            )
        if request.min_tokens > wanted:
            problem = f"must be from 0 to max_tokens ({wanted}), got {request.min_tokens}"
            raise RequestError("min_tokens", problem)
        return wanted


def _beam_params(request: Request, text: TextOptions) -> BeamParams | None:
    if request.beam_width == 1:
        return None
    stops = text if text.has_stops else None
    return BeamParams(request.beam_width, request.length_penalty, request.early_stopping, stops)


def processor_for(
    loaded: LoadedTokenizer,
    info: ExecutorInfo,
    settings: Settings,
    image_markup: ImageMarkup | None,
) -> InputProcessor:
    loaded.require_rows(info.vocab_size)
    if image_markup and not loaded.has_stock_template:
        image_markup = image_markup._replace(templates="")
    processor = InputProcessor(
        loaded.tokenizer,
        usable_config(info.generation_config, settings.drop_generation_settings),
        info.vocab_size,
        info.model_context,
        info.cache.has_encoder,
        settings.special_tokens_in_messages,
        settings.tool_format,
        loaded.lora_styles,
        image_markup,
        info.vectors,
        loaded.lora_folder,
    )
    processor.context = info.context
    return processor
