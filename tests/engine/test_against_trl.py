"""Under like settings, Flash's gradients are TRL's."""

import pytest
import trl
from datasets import Dataset
from transformers import TrainerCallback

from flash.chat.model_source import ModelSource
from flash.chat.renderer import Renderer
from flash.core.sample import Sample
from flash.engine.forward.packed import PackedForward
from flash.engine.logprobs import token_logprobs
from flash.spec.schema import TrainSpec
from flash.train.algorithms.grpo import Grpo
from flash.train.reporter import Reporter
from flash.train.rollouts.generator import RolloutGenerator
from tests.support.harness.scripted import ScriptedSampler, ScriptedTask, row_of
from tests.support.models.sample_trees import loss_and_gradients, worst_error
from tests.support.models.tiny import plan, trained_policy

QUESTIONS = ["What is two and two?", "What is the capital of Peru?", "Name a bird.", "Name a big river."]
ANSWERS = ["4", "It is Lima, on the coast.", "A wren.", "The Nile"]


def user(text):
    return [{"role": "user", "content": text}]


def trl_gradients(trainer_class, config_class, folder, scratch, rows, settings, **parts):
    policy = trained_policy(folder)
    gradients = {}

    class Capture(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            gradients.update({name: weight.grad.clone() for name, weight in policy.trainable().items()})

    common = {"max_steps": 1, "max_grad_norm": 0, "bf16": False, "use_cpu": True, "gradient_checkpointing": False}
    config = config_class(output_dir=scratch, report_to=[], save_strategy="no", **common, **settings)
    tokenizer = Renderer.load(ModelSource(str(folder))).tokenizer
    parts |= {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer, "callbacks": [Capture()]}
    trainer_class(model=policy.peft, args=config, **parts).train()
    return gradients


def test_sft(tiny_model, tmp_path):
    # Written out by hand for TRL, so that Flash's rendering and loss mask are checked too.
    tokenizer = Renderer.load(ModelSource(str(tiny_model))).tokenizer
    rows = []
    for question, answer in zip(QUESTIONS, ANSWERS, strict=True):
        prompt = tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")
        completion = tokenizer.encode(f"{answer}<|im_end|>")
        rows.append({"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion})
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    expected = trl_gradients(trl.SFTTrainer, trl.SFTConfig, tiny_model, tmp_path, rows, settings)

    turns = [[*user(q), {"role": "assistant", "content": a}] for q, a in zip(QUESTIONS, ANSWERS, strict=True)]
    samples = [one for messages in turns for one in Renderer(tokenizer).samples(messages)]
    _, gradients = loss_and_gradients(PackedForward(trained_policy(tiny_model), plan()), samples)
    assert worst_error(gradients, expected) < 1e-5


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_grpo(tiny_model, tmp_path, temperature):
    episodes = []

    def reward(prompts, completion_ids, **_):
        # One group has equal rewards: it must count in N and nowhere else.
        rewards = [1.0 if p == user(QUESTIONS[0]) else sum(c) % 7 for p, c in zip(prompts, completion_ids, strict=True)]
        episodes.extend(zip(prompts, completion_ids, rewards, strict=True))
        return rewards

    settings = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4, "num_generations": 8}
    settings |= {"max_completion_length": 40, "temperature": temperature, "loss_type": "dapo", "scale_rewards": "none"}
    rows = [{"prompt": user(question)} for question in QUESTIONS]
    expected = trl_gradients(trl.GRPOTrainer, trl.GRPOConfig, tiny_model, tmp_path, rows, settings, reward_funcs=reward)
    assert len({len(tokens) for _, tokens, _ in episodes}) > 1, "the completions should differ in length"

    forward = PackedForward(trained_policy(tiny_model), plan())
    renderer = Renderer.load(ModelSource(str(tiny_model)))

    def logprobs(prompt, tokens):
        sample = Sample(prompt + tokens, list(range(len(prompt), len(prompt) + len(tokens))), [])
        return token_logprobs(forward, [sample], temperature)[0]

    # TRL's own completions and rewards are given again.
    sampler = ScriptedSampler(lambda index, _: episodes[index][1], renderer, logprobs)
    rollouts = RolloutGenerator(
        sampler, renderer, ScriptedTask([reward for *_, reward in episodes]), Reporter(print), 4096
    )
    grpo = Grpo(TrainSpec(group_size=8, temperature=temperature, max_completion_tokens=40), rollouts)
    batch = grpo.batch([row_of(prompt, renderer.prompt(prompt)) for prompt, _, _ in episodes[::8]], seed=0)
    _, gradients = loss_and_gradients(forward, batch.samples, temperature)
    assert batch.metrics["groups_without_signal"] == 1
    assert worst_error(gradients, expected) < 1e-5
