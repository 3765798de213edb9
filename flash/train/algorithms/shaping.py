"""What a spec can change in GRPO's advantages: a length penalty, an entropy mask and a KL penalty."""

import math
from dataclasses import replace

from flash.chat.renderer import Renderer
from flash.core.sample import Sample, is_forced
from flash.train.rollouts.episode import Episode


def reasoning_tokens(episode: Episode, renderer: Renderer) -> list[int]:
    """For each turn."""
    texts = [turn.reply.message.get("reasoning_content") for turn in episode.turns]
    return [len(renderer.tokenizer.encode(text, add_special_tokens=False)) if text else 0 for text in texts]


def with_length_penalty(episode: Episode, price: float, renderer: Renderer) -> Episode:
    """A copy with `price` for each reasoning token taken off its rewards. The environment's own score is reported."""
    costs = [price * tokens for tokens in reasoning_tokens(episode, renderer)]
    score = episode.score
    assert score.value is not None
    turns = score.turns and [reward - cost for reward, cost in zip(score.turns, costs, strict=True)]
    return replace(episode, score=score._replace(value=score.value - sum(costs), turns=turns))


def without_forced_credit(sample: Sample) -> Sample:
    """With no credit for the tokens that a grammar left no choice about."""
    if not sample.allowed:
        return sample
    return replace(
        sample, weights=[0.0 if is_forced(m) else x for x, m in zip(sample.weights, sample.allowed, strict=True)]
    )


def with_entropy_mask(samples: list[Sample], entropies: list[list[float]], share: float) -> list[Sample]:
    """Of the tokens with credit, that `share` keeps it which has the highest entropy. Ties keep it too."""
    tokens = [list(zip(one.weights, row, strict=True)) for one, row in zip(samples, entropies, strict=True)]
    credited = sorted(entropy for row in tokens for weight, entropy in row if weight)
    if not credited:
        return samples
    # Rounded first, since 0.07 * 100 is a little above 7.
    least = credited[-max(1, math.ceil(round(share * len(credited), 9)))]
    kept = ([weight if entropy >= least else 0.0 for weight, entropy in row] for row in tokens)
    return [replace(one, weights=weights) for one, weights in zip(samples, kept, strict=True)]


def with_kl_penalty(sample: Sample, reference: list[float], strength: float) -> tuple[Sample, float]:
    """With the gradient of `strength` times KL(policy || reference) added, and the sum of its tokens' estimates."""
    estimates = [ours - theirs for ours, theirs in zip(sample.sampler_logprobs or (), reference, strict=True)]
    weights = [weight - strength * kl for weight, kl in zip(sample.weights, estimates, strict=True)]
    return replace(sample, weights=weights), sum(estimates)
