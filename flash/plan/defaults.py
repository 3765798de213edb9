"""The default learning rate and step size. docs/reference/defaults.md gives their sources."""

import math

from flash.core.profile import ModelShape
from flash.spec.algorithms import ALGORITHMS

# The best SFT rate by the model's width, for a run of 1,000 steps with lora_alpha = 32. Between two widths it follows
# a power law. The first is measured on SmolLM2, and the others are Tinker's published rules.
_LLAMA_RATES = ((960, 1.7e-3), (2000, 5e-4), (20_000, 8.3e-5))
_QWEN_RATES = ((200, 6e-4), (20_000, 4.2e-4))
BASE_ALPHA = 32
ALPHA_EXPONENT = 0.5
# Short runs want more, up to one and a half times as much.
BASE_STEPS = 1000
STEPS_EXPONENT = 0.176
SHORTEST_RUN = 100
# Smaller steps of SFT are noisier, and a small set is soon learnt by heart.
FULL_BATCH = 32
BATCH_EXPONENT = 1 / 3

# Few rows teach more in many small steps than in a few large ones, at about the same cost.
ENOUGH_STEPS = 100


def default_learning_rate(algorithm: str, model: ModelShape, alpha: float, steps: int, rows_per_step: int) -> float:
    """To two significant digits."""
    rate = _rate_of(model) * ALGORITHMS[algorithm].learning_rate_factor
    rate *= (BASE_ALPHA / alpha) ** ALPHA_EXPONENT
    rate *= (BASE_STEPS / max(steps, SHORTEST_RUN)) ** STEPS_EXPONENT
    if not ALGORITHMS[algorithm].has_rollouts:
        rate *= min(1, rows_per_step / FULL_BATCH) ** BATCH_EXPONENT
    return float(f"{rate:.2g}")


def default_rows_per_step(algorithm: str, rows_in_all_epochs: int, most: int) -> int:
    """`most`, halved until the run has enough steps."""
    size = most
    while size > ALGORITHMS[algorithm].fewest_rows_per_step and rows_in_all_epochs < ENOUGH_STEPS * size:
        size //= 2
    return size


def _rate_of(model: ModelShape) -> float:
    llama = _interpolated(_LLAMA_RATES, model.hidden)
    qwen = _interpolated(_QWEN_RATES, model.hidden)
    if model.family == "llama":
        return llama
    # Too low a rate costs a little, and too high a one the whole run, so other families get the lower.
    return qwen if model.family.startswith("qwen") else min(llama, qwen)


def _interpolated(rates: tuple[tuple[int, float], ...], width: int) -> float:
    import numpy as np  # Slow to import, and most commands choose no rate.

    return math.exp(np.interp(math.log(width), *np.log(rates).T))
