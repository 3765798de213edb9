"""Random trees of Samples, a plain oracle for the loss, and a forward pass that leaks on purpose."""

import random
from dataclasses import replace

import numpy as np
import torch

from flash.core.sample import Sample
from flash.engine.backend import Backend
from flash.engine.distributed.executor import ONE_PROCESS
from flash.engine.forward.packed import PackedForward
from tests.support.models.tiny import VOCABULARY

# Prompt length, responses, response length.
GROUPS = [(256, 32, 8), (256, 32, 4), (24, 32, 8), (24, 32, 4), (256, 1, 8), (24, 1, 4)]


def sample(rng, tokens, trained):
    # The sampler's log-probs lie on both sides of the cap on the ratio.
    return Sample(tokens, trained, [rng.gauss(0.5, 1) for _ in trained], [rng.uniform(-8, -4) for _ in trained])


def group(prompt_length, responses, response_length, seed=0):
    rng = random.Random(seed)
    prompt = rng.choices(range(VOCABULARY), k=prompt_length)
    trained = range(response_length)
    return [
        sample(rng, prompt + rng.choices(range(VOCABULARY), k=response_length), [prompt_length + i for i in trained])
        for _ in range(responses)
    ]


def random_forest(seed):
    """Sequences that branch off earlier ones anywhere: also repeats, prefixes of others, and separate roots."""
    rng = random.Random(seed)
    sequences = [[]]
    for _ in range(rng.randint(2, 24)):
        parent = rng.choice(sequences)
        stem = parent[: rng.choice([len(parent), rng.randint(0, len(parent))])]
        added = max(rng.choice([0, 1, rng.randint(1, 40)]), 2 - len(stem))
        sequences.append(stem + rng.choices(range(VOCABULARY), k=added))
    picks = [sorted(rng.sample(range(1, len(s)), rng.randint(1, len(s) - 1))) for s in sequences[1:]]
    return [sample(rng, tokens, trained) for tokens, trained in zip(sequences[1:], picks, strict=True)]


def take_gradients(policy):
    gradients = {name: weight.grad.clone() for name, weight in policy.trainable().items()}
    policy.model.zero_grad()
    return gradients


def accumulate_gradients(forward, samples, temperature=1.0, executor=ONE_PROCESS):
    loss = "cross_entropy" if samples[0].sampler_logprobs is None else "importance_sampling"
    return Backend(forward, executor).forward_backward(samples, loss, temperature, forward.policy.active)


def loss_and_gradients(forward, samples, temperature=1.0):
    return accumulate_gradients(forward, samples, temperature).value, take_gradients(forward.policy)


def oracle(policy, samples, temperature=1.0):
    """The loss as it is written down: one whole sequence at a time, with none of the engine's code."""
    loss = 0
    count = sum(len(one.trained) for one in samples)
    for one in samples:
        logits = policy.model(torch.tensor([one.tokens], device=policy.device)).logits[0]
        logprobs = (logits / temperature).log_softmax(-1)
        for number, index in enumerate(one.trained):
            logprob = logprobs[index - 1, one.tokens[index]]
            ratio = (logprob.detach() - one.sampler_logprobs[number]).exp().clamp(max=2) if one.sampler_logprobs else 1
            loss = loss - (one.weights[number] * ratio * logprob).double() / count
    loss.backward()
    return loss.item(), take_gradients(policy)


def worst_error(gradients, expected):
    """The largest relative error of any one adapter matrix's gradient."""
    assert gradients.keys() == expected.keys()
    assert all(gradient.norm() > 0 for gradient in expected.values())
    errors = torch.stack([(gradients[name] - wanted).norm() / wanted.norm() for name, wanted in expected.items()])
    return errors.max().item()


class LeakyForward(PackedForward):
    """Each segment sees all of the pack before it, its siblings included."""

    def _states(self, pack):
        ends = pack.segment_bounds[1:]
        paths = np.concatenate([np.arange(end) for end in ends])
        return super()._states(replace(pack, paths=paths, path_bounds=np.cumsum([0, *ends], dtype=np.int32)))
