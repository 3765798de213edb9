"""The GPU's sampler: vLLM in this process, on the trainer's card, with the adapter merged into its weights."""

from collections.abc import Collection
from itertools import count

import numpy as np
import torch

from flash.core.errors import InputError, first_line
from flash.engine.policy import Policy
from flash.engine.sampler import Completion, Request
from flash.engine.stops import NO_STOPS, Stops
from flash.engine.vllm_start import start_vllm
from flash.plan.work import Plan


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
        stops: Stops = NO_STOPS,
    ) -> None:
        """With `split` above 1, that many ranks each hold a part of the model, and must all get the same requests."""
        self._policy, self._end_tokens, self._stops = policy, sorted(end_tokens), stops
        self._version: int | None = None
        self._sleeps, self._asleep, self._split = plan.sleep, False, split
        self._llm = start_vllm(policy, plan, longest, seed, split)
        self._engine, self._numbers = self._llm.llm_engine, count()
        self._open: dict[str, tuple[int, list[int], list[float]]] = {}
        self.rest()

    def add(self, key: int, request: Request) -> None:
        """A request's seed cannot repeat its answer, since vLLM's results depend on how it batches."""
        from vllm import SamplingParams

        self._hand_over()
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
        name, prompt = str(next(self._numbers)), {"type": "token", "prompt_token_ids": request.prompt}
        self._open[name] = key, [], []
        self._engine.engine_core.add_request(
            self._engine.input_processor.process_inputs(name, prompt, settings, supported_tasks=("generate",))
        )

    def step(self) -> dict[int, Completion]:
        ended = {}
        # Straight from the core. Decoding waits for the host, and the engine's own bookkeeping would add to that.
        for output in self._engine.engine_core.get_output().outputs:
            key, tokens, logprobs = self._open[output.request_id]
            tokens += output.new_token_ids
            if output.new_logprobs:
                logprobs += output.new_logprobs.logprobs[:, 0].tolist()
            if (stopped := bool(tokens) and self._stops.reached(tokens)) and not output.finished:
                self._engine.engine_core.abort_requests([output.request_id])
            if stopped or output.finished:
                del self._open[output.request_id]
                ended[key] = Completion(tokens, logprobs, cut_off=not stopped and tokens[-1] not in self._end_tokens)
        return ended

    def rest(self) -> None:
        if self._sleeps and not self._asleep:
            self._llm.sleep(level=2)  # Its weights are dropped, not copied to the host: the policy has them all.
            self._asleep = True

    def _hand_over(self) -> None:
        waking, self._asleep = self._asleep, False
        if waking:
            torch.cuda.empty_cache()
            self._llm.wake_up()
        elif self._version == self._policy.version:
            return
        try:
            self._llm.apply_model(lambda model: model.load_weights(self._policy.merged_weights(everything=waking)))
        except (KeyError, ValueError) as error:
            raise InputError(
                f"this version of Flash cannot sample from a `{self._policy.model.config.model_type}` model on a GPU: "
                f"vLLM names its layers otherwise ({first_line(error)})"
            ) from error
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, which holds keys computed with the old weights")
        self._version = self._policy.version
