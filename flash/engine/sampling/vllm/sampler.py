"""The GPU's sampler: vLLM in this process, on the trainer's GPU, with the adapter merged into its weights."""

from collections.abc import Collection
from itertools import count
from typing import NamedTuple

import numpy as np
import torch

from flash.chat.grammar import Grammar, Matcher
from flash.core.audit_record import WeightChecksums
from flash.core.errors import InputError, first_line
from flash.engine.model.policy import Policy
from flash.engine.sampling.base import Completion, SampleRequest
from flash.engine.sampling.stop_sequences import NO_STOPS, StopSequences
from flash.engine.sampling.vllm.startup import start_vllm
from flash.engine.sampling.vllm.weight_checksums import VllmReader
from flash.plan.work import Plan


class _Open(NamedTuple):
    key: int
    tokens: list[int]
    logprobs: list[float]
    matcher: Matcher | None


class VllmSampler:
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
    ) -> None:
        """With `split` above 1, that many ranks each hold a part of the model, and must all get the same requests."""
        self._policy = policy
        self._end_tokens = sorted(end_tokens)
        self._stops = stops
        self._version: int | None = None
        self._sleeps = plan.sleep
        self._asleep = False
        self._split = split
        self._llm = start_vllm(policy, plan, longest, seed, split, images)
        self._engine = self._llm.llm_engine
        self._numbers = count()
        self._open: dict[str, _Open] = {}
        self._reader: VllmReader | None = None
        # Asleep, its weights are dropped: the policy has them all, though those of a vision tower under other names.
        self._drops_weights = not images
        self._grammar = grammar
        if grammar:
            from flash.engine.sampling.vllm.requests import Matchers

            self._matchers = Matchers(self._engine.engine_core.engine_core, policy.shape.vocabulary)
        self.sleep()

    def add(self, key: int, request: SampleRequest) -> None:
        """A request's seed cannot repeat its answer, since vLLM's results depend on how it batches."""
        from vllm import SamplingParams

        self.sync_weights()
        if self._split > 1:
            # Each rank draws the tokens for itself from these global generators, which rank 0's loop may have used.
            np.random.seed(request.seed)
            torch.cuda.manual_seed(request.seed)
        settings = SamplingParams(
            temperature=request.temperature,
            max_tokens=request.max_tokens,
            stop_token_ids=list(self._end_tokens),
            ignore_eos=True,  # The renderer's end tokens are the only ones.
            logprobs=0 if request.temperature else None,
            detokenize=False,
            skip_clone=True,
        )
        # A key comes again with an episode's next turn, perhaps while vLLM still has a step of the last one queued.
        name = str(next(self._numbers))
        prompt = {"type": "token", "prompt_token_ids": request.prompt}
        if request.images:
            from flash.engine.sampling.vllm.requests import with_images

            prompt = with_images(request, self._policy.multimodal)
        processed = self._engine.input_processor.process_inputs(name, prompt, settings, supported_tasks=("generate",))
        if matcher := self._grammar.matcher(request.prompt) if self._grammar else None:
            self._matchers.attach(processed, matcher)
        self._open[name] = _Open(key, [], [], matcher)
        self._engine.engine_core.add_request(processed)

    def step(self) -> dict[int, Completion]:
        ended = {}
        # Straight from the core. Decoding waits for the host, and the engine's own bookkeeping would add to that.
        for output in self._engine.engine_core.get_output().outputs:
            key, tokens, logprobs, matcher = self._open[output.request_id]
            tokens += output.new_token_ids
            if output.new_logprobs:
                logprobs += output.new_logprobs.logprobs[:, 0].tolist()
            if (stopped := bool(tokens) and self._stops.reached(tokens)) and not output.finished:
                self._engine.engine_core.abort_requests([output.request_id])
            if stopped or output.finished:
                del self._open[output.request_id]
                cut_off = not stopped and tokens[-1] not in self._end_tokens
                ended[key] = Completion(tokens, logprobs, cut_off, matcher.allowed[: len(tokens)] if matcher else None)
        return ended

    def weight_checksums(self, afresh: bool = False) -> list[WeightChecksums]:
        if afresh or not self._reader:
            (model,) = self._llm.apply_model(lambda model: model)
            self._reader = VllmReader(self._policy, model, torch.distributed.get_rank() if self._split > 1 else 0)
        return [self._reader.read()]

    def sleep(self) -> None:
        if self._sleeps and not self._asleep:
            self._llm.sleep(level=2 if self._drops_weights else 1)
            self._asleep = True

    def sync_weights(self) -> None:
        waking = self._asleep
        self._asleep = False
        if waking:
            torch.cuda.empty_cache()
            self._llm.wake_up()
        elif self._version == self._policy.version:
            return
        weights = self._policy.merged_weights(everything=waking and self._drops_weights)
        try:
            self._llm.apply_model(lambda model: model.load_weights(weights))
        except (KeyError, ValueError) as error:
            raise InputError(
                f"this version of Flash cannot sample from a `{self._policy.model.config.model_type}` model on a GPU: "
                f"vLLM names its layers otherwise ({first_line(error)})"
            ) from error
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, which holds keys computed with the old weights")
        self._version = self._policy.version
