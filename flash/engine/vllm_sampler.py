"""The GPU's sampler: vLLM in this process, on the trainer's card, with the adapter merged into its weights."""

import os
from collections.abc import Collection

import numpy as np
import torch

from flash.core.errors import InputError, first_line
from flash.engine.policy import Policy
from flash.engine.sampler import Completion, Request
from flash.plan.memory import cache_bytes_per_token
from flash.plan.work import MOST_SEQUENCES, PREFILL_TOKENS, Plan


class VllmSampler:
    gathering = False  # A request joins the running batch at the next step.

    def __init__(
        self, policy: Policy, end_tokens: Collection[int], plan: Plan, longest: int, seed: int, split: int = 1
    ) -> None:
        """With `split` above 1, that many ranks each hold a part of the model, and must all get the same requests."""
        # In this process, weights are handed over on the card with no copy through the host.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        # FlashInfer speeds up top-k and top-p, which are not used here, and may compile its kernels at start-up.
        os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
        try:
            from vllm import LLM
        except ImportError as error:
            raise InputError(
                f"sampling on a GPU needs vLLM, which cannot be imported ({error}); "
                "install Flash with its `gpu` extra, or set FLASH_DEVICE=cpu"
            ) from error
        self._policy, self._end_tokens = policy, sorted(end_tokens)
        self._version: int | None = None
        self._sleeps, self._asleep, self._split = plan.sleep, False, split
        among_ranks = "LOCAL_RANK" in os.environ and torch.distributed.is_initialized()
        self._llm = LLM(
            model=policy.source.name,
            revision=policy.source.revision,
            trust_remote_code=policy.source.trust_remote_code,
            dtype="bfloat16",
            seed=seed,
            skip_tokenizer_init=True,
            generation_config="vllm",
            max_model_len=longest,
            max_num_seqs=MOST_SEQUENCES,
            max_num_batched_tokens=min(PREFILL_TOKENS, MOST_SEQUENCES * longest),
            # The plan sizes the cache. The share of the card then only decides whether vLLM agrees to start.
            kv_cache_memory_bytes=plan.cache_tokens * cache_bytes_per_token(policy.shape, split),
            gpu_memory_utilization=0.01,
            enable_prefix_caching=True,
            enable_sleep_mode=plan.sleep,
            tensor_parallel_size=split,
            # Among torchrun's ranks, only this executor takes its rank and card from there, with a split of 1 too.
            distributed_executor_backend="external_launcher" if among_ranks else None,
            disable_custom_all_reduce=True,  # It cannot share expandable segments between processes.
            # By default, vLLM reports log-probs from before the temperature is applied.
            logprobs_mode="processed_logprobs",
            # CUDA graphs make decoding fast. Compiling on top would add most of a minute to every start.
            compilation_config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
        )
        self.rest()

    def add(self, key: int, request: Request) -> None:
        """A request's seed cannot repeat its answer, since vLLM's results depend on how it batches."""
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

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
            flat_logprobs=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        (prompt,) = self._llm.renderer.render_cmpl([{"prompt_token_ids": request.prompt}])
        self._llm.llm_engine.add_request(str(key), prompt, settings)

    def step(self) -> dict[int, Completion]:
        ended = {int(result.request_id): result.outputs[0] for result in self._llm.llm_engine.step() if result.finished}
        return {
            key: Completion(
                tokens=list(output.token_ids),
                logprobs=[output.logprobs.logprobs[at] for at in output.logprobs.start_indices]
                if output.logprobs
                else [],
                cut_off=output.token_ids[-1] not in self._end_tokens,
            )
            for key, output in ended.items()
        }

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
