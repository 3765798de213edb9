"""What holds the card, in the process of vLLM's core."""

import sys
from typing import Any
from unittest.mock import patch

from vllm.v1.worker import gpu_worker

from flash.engine.tuning import take_one_setting
from flash.engine.vllm_start import quick_start


class Worker(gpu_worker.Worker):
    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        take_one_setting(*(one for name, one in list(sys.modules.items()) if "flash_linear_attention.ops." in name))

    def compile_or_warm_up_model(self) -> Any:
        """Where the start is to be quick, a sampling option's kernels are compiled by the first request to use it."""
        # Whatever the model, `kernel_warmup` compiles dozens of kernels for the routers of other families.
        without_others = patch.object(gpu_worker, "kernel_warmup")
        with without_others if self.compilation_config.mode else quick_start(self.model_config.hf_config):
            return super().compile_or_warm_up_model()
