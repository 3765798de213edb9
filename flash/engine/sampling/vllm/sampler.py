"""The GPU's sampler: vLLM in this process, colocated with the trainer on its GPU."""

from collections.abc import Collection
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch

from flash.chat.grammar import Grammar, Matcher
from flash.core.audit_record import WeightChecksums
from flash.engine.model.adapter_names import active_adapter
from flash.engine.model.policy import Policy
from flash.engine.sampling.base import Completion, SampleRequest
from flash.engine.sampling.stop_sequences import NO_STOPS, StopSequences
from flash.engine.sampling.vllm.patches import install_grammar_backend
from flash.engine.sampling.vllm.startup import start_vllm
from flash.engine.sampling.vllm.weight_checksums import VllmChecksumReader
from flash.engine.sampling.vllm.weight_sync import MergedWeightSync, WeightSync
from flash.plan.work import Plan


class _OpenRequest(NamedTuple):
    key: int
    tokens: list[int]
    logprobs: list[float]
    matcher: Matcher | None


class VllmSampler:
    """Samples each request from the adapter that is active when it is added."""

    gathering = False  # A request joins the running batch at the next step.

    def __init__(
        self,
        policy: Policy,
        end_tokens: Collection[int],
        plan: Plan,
        longest: int,
        seed: int,
        split: int = 1,
        stops: StopSequences = NO_STOPS,
        grammar: Grammar | None = None,
        images: bool = False,
        weight_sync: type[WeightSync] = MergedWeightSync,
    ) -> None:
        """`split` is the tensor parallel size. Its ranks each hold a part of the model, and need the same requests."""
        self._policy = policy
        self._decoder = policy.model.get_decoder()
        self._end_tokens = sorted(end_tokens)
        self._stops = stops
        self._grammar = grammar
        self._split = split
        self._weight_sync = weight_sync(policy)
        self._adapter: str | None = None
        self._version: int | None = None
        self._lora_request: Any = None
        self._sleeps = plan.sleep
        self._asleep = False
        # Asleep, its weights are dropped: the policy has them all, though those of a vision tower under other names.
        self._drops_weights = self._weight_sync.merges and not images
        self._llm = start_vllm(policy, plan, longest, seed, split, images, **self._weight_sync.engine_options())
        self._engine = self._llm.llm_engine
        self._request_ids = count()
        self._open: dict[str, _OpenRequest] = {}
        self._reader: VllmChecksumReader | None = None
        if grammar:
            from flash.engine.sampling.vllm.requests import GrammarBackend

            self._grammar_backend = GrammarBackend(policy.shape.vocabulary)
            install_grammar_backend(self._llm, self._grammar_backend)
        self.sleep()

    def add(self, key: int, request: SampleRequest) -> None:
        """A request's seed cannot repeat its answer, since vLLM's results depend on how it batches."""
        from vllm import SamplingParams

        self.sync_weights()
        if self._split > 1:
            # Each rank draws the tokens for itself from these global generators, which rank 0's loop may have used.
            np.random.seed(request.seed)
            torch.cuda.manual_seed(request.seed)
        params = SamplingParams(
            temperature=request.temperature,
            max_tokens=request.max_tokens,
            stop_token_ids=list(self._end_tokens),
            ignore_eos=True,  # The renderer's end tokens are the only ones.
            logprobs=0 if request.temperature else None,
            detokenize=False,
            skip_clone=True,
        )
        # A key comes again with an episode's next turn, perhaps while vLLM still has a step of the last one queued.
        request_id = str(next(self._request_ids))
        prompt = {"type": "token", "prompt_token_ids": request.prompt}
        if request.images:
            from flash.engine.sampling.vllm.requests import multimodal_prompt

            prompt = multimodal_prompt(request, self._policy.multimodal)
        processed = self._engine.input_processor.process_inputs(
            request_id, prompt, params, supported_tasks=("generate",), lora_request=self._lora_request
        )
        matcher = self._grammar.matcher(request.prompt) if self._grammar else None
        if matcher:
            self._grammar_backend.attach(processed, matcher)
        self._open[request_id] = _OpenRequest(key, [], [], matcher)
        self._engine.engine_core.add_request(processed)

    def step(self) -> dict[int, Completion]:
        ended = {}
        # Straight from the core. Decoding waits for the host, and the engine's own bookkeeping would add to that.
        for output in self._engine.engine_core.get_output().outputs:
            key, tokens, logprobs, matcher = self._open[output.request_id]
            tokens += output.new_token_ids
            if output.new_logprobs:
                logprobs += output.new_logprobs.logprobs[:, 0].tolist()
            stopped = bool(tokens) and self._stops.reached(tokens)
            if stopped and not output.finished:
                self._engine.engine_core.abort_requests([output.request_id])
            if stopped or output.finished:
                del self._open[output.request_id]
                cut_off = not stopped and tokens[-1] not in self._end_tokens
                ended[key] = Completion(tokens, logprobs, cut_off, matcher.allowed[: len(tokens)] if matcher else None)
        return ended

    def weight_checksums(self, afresh: bool = False) -> list[WeightChecksums]:
        if afresh or not self._reader:
            (model,) = self._llm.apply_model(lambda model: model)
            rank = torch.distributed.get_rank() if self._split > 1 else 0
            self._reader = VllmChecksumReader(self._policy, model, rank, merged=self._weight_sync.merges)
        return [self._reader.read()]

    def sleep(self) -> None:
        if self._sleeps and not self._asleep:
            self._llm.sleep(level=2 if self._drops_weights else 1)
            self._asleep = True

    def sync_weights(self) -> None:
        """Wakes vLLM, and gives it the active adapter if it has another, or an older version."""
        adapter = active_adapter(self._decoder)
        waking = self._asleep
        self._asleep = False
        if waking:
            torch.cuda.empty_cache()
            self._llm.wake_up()
        elif self._adapter == adapter and self._version == self._policy.version:
            return
        self._lora_request = self._weight_sync.push(self._llm, weights_dropped=waking and self._drops_weights)
        self._adapter = adapter
        self._version = self._policy.version
