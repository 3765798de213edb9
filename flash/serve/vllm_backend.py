"""Serves with vLLM's engine, whose core has a process of its own. Each request names its adapter."""

import asyncio
import os
from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import count
from pathlib import Path
from typing import Any

from flash.chat.source import ModelSource
from flash.chat.vision import Vision
from flash.core.errors import InputError, first_line
from flash.core.profile import Shape
from flash.engine.sampler import Request
from flash.engine.sight import Sight
from flash.serve.adapters import layer_sizes
from flash.serve.backend import LONGEST_CONTEXT, MOST_TOP_LOGPROBS, Generation, Token

# Adapters in one step of decoding, and in the host's memory. Others wait a step, or are read from the disk again.
ADAPTERS_AT_ONCE, ADAPTERS_HELD = 4, 32
MOST_SEQUENCES = 256
_VARIABLES = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # It may compile its kernels with nvcc, which a worker need not have.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # This process has threads.
}


def engine_options(shape: Shape, rank: int, cards: int) -> dict[str, Any]:
    options: dict[str, Any] = {"dtype": "bfloat16", "generation_config": "vllm", "tensor_parallel_size": cards}
    options |= {
        "enable_lora": True,
        "max_lora_rank": rank,
        "max_loras": ADAPTERS_AT_ONCE,
        "max_cpu_loras": ADAPTERS_HELD,
    }
    # As long a context as the card has room for.
    options |= {"max_model_len": -1, "max_num_seqs": MOST_SEQUENCES, "max_logprobs": MOST_TOP_LOGPROBS}
    # Linear attention has one state for a whole prefix, which a conversation that diverges inside it cannot use.
    options["enable_prefix_caching"] = not shape.state_width
    return options | ({"gdn_prefill_backend": "triton"} if shape.state_width else {})


class VllmBackend:
    name, rounded = "vLLM", True

    def __init__(self, source: ModelSource, skeleton: Any, shape: Shape, rank: int, cards: int) -> None:
        os.environ.update(_VARIABLES | os.environ)
        try:
            from vllm.engine.arg_utils import AsyncEngineArgs
            from vllm.v1.engine.async_llm import AsyncLLM
        except ImportError as error:
            raise InputError(
                f"serving on a GPU needs vLLM, which cannot be imported ({error}); install Flash with its `gpu` extra"
            ) from error
        from vllm.config import StructuredOutputsConfig

        vision, options = Vision.load(source, skeleton.config), engine_options(shape, rank, cards)
        if vision:  # Images come processed, as the trainer had them.
            options |= {"limit_mm_per_prompt": {"video": 0}, "mm_processor_cache_gb": 0}
        arguments = AsyncEngineArgs(
            model=source.name,
            revision=source.revision,
            trust_remote_code=source.trust_remote_code,
            structured_outputs_config=StructuredOutputsConfig(backend="guidance"),
            disable_custom_all_reduce=True,  # It cannot share expandable segments between processes.
            disable_log_stats=True,
            **options,
        )
        self._engine, self._sight = AsyncLLM.from_engine_args(arguments), Sight(skeleton, vision)
        self.config, self.context = skeleton.config, min(self._engine.model_config.max_model_len, LONGEST_CONTEXT)
        self.vocabulary, self.layers = self._engine.model_config.get_vocab_size(), layer_sizes(skeleton)
        self._adapters: dict[str | None, Any] = {None: None}
        self._numbers = count(1)

    async def load(self, adapter: str, folder: Path) -> None:
        from vllm.lora.request import LoRARequest

        request = LoRARequest(adapter, next(self._numbers), str(folder))
        try:
            await self._engine.add_lora(request)
        except Exception as error:
            if not self.is_alive():
                raise
            raise InputError(f"vLLM cannot load the adapter: {first_line(error)}") from error
        self._adapters[adapter] = request

    async def unload(self, adapter: str) -> None:
        await self._engine.remove_lora(self._adapters.pop(adapter).lora_int_id)

    async def score(self, adapter: str | None, tokens: list[int], count: int) -> list[float]:
        from vllm import SamplingParams

        settings = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0, detokenize=False)
        outputs = [
            output async for output in self._ask({"type": "token", "prompt_token_ids": tokens}, settings, adapter)
        ]
        scored = zip(tokens[-count:], outputs[-1].prompt_logprobs[-count:], strict=True)
        return [logprobs[token].logprob for token, logprobs in scored]

    async def generate(self, generation: Generation) -> AsyncGenerator[list[Token], None]:
        tokens, images = generation.prompt
        prompt: dict[str, Any] = {"type": "token", "prompt_token_ids": tokens}
        if images:
            from flash.engine.vllm_requests import with_images

            prompt = await asyncio.to_thread(with_images, Request(tokens, 0, 0, 0, images), self._sight)
        try:
            async with aclosing(self._ask(prompt, _settings(generation), generation.adapter)) as outputs:
                async for output in outputs:
                    (choice,) = output.outputs
                    if choice.token_ids:
                        yield _tokens(choice, generation.top_logprobs)
        except ValueError as error:  # How vLLM refuses a request.
            raise InputError(first_line(error)) from None

    def is_alive(self) -> bool:
        return not self._engine.errored

    def close(self) -> None:
        self._engine.shutdown()

    def _ask(self, prompt: dict[str, Any], settings: Any, adapter: str | None) -> AsyncGenerator[Any, None]:
        return self._engine.generate(prompt, settings, str(next(self._numbers)), lora_request=self._adapters[adapter])


def _settings(generation: Generation) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

    sampling, grammar = generation.sampling, generation.grammar
    same = ("top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "min_tokens")
    return SamplingParams(
        temperature=0 if sampling.is_greedy else sampling.temperature,
        top_p=sampling.top_p or 1,
        seed=generation.seed,
        max_tokens=generation.max_tokens,
        logit_bias=sampling.logit_bias or None,
        logprobs=generation.top_logprobs,
        stop_token_ids=[] if sampling.ignore_eos else sorted(generation.end_tokens),
        ignore_eos=True,  # The renderer's end tokens are the only ones.
        structured_outputs=StructuredOutputsParams(grammar=grammar.text(generation.prompt.tokens)) if grammar else None,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        skip_clone=True,
        **{name: getattr(sampling, name) for name in same},
    )


def _tokens(choice: Any, top: int | None) -> list[Token]:
    if top is None:
        return [Token(token) for token in choice.token_ids]
    tokens = []
    for token, found in zip(choice.token_ids, choice.logprobs, strict=True):
        best = sorted(((other, one.logprob) for other, one in found.items()), key=lambda pair: -pair[1])
        tokens.append(Token(token, found[token].logprob, tuple(best[:top])))
    return tokens
