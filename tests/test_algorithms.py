"""What each algorithm makes of scripted episodes, and what the step does with it."""

from itertools import cycle

import pytest
import torch

from flash.chat.renderer import Renderer
from flash.chat.source import ModelSource
from flash.core.errors import InputError, ScoringError
from flash.core.sample import Sample
from flash.core.spec import TrainSpec
from flash.engine.forward import TreeForward
from flash.engine.policy import Policy
from flash.engine.sampler import Completion
from flash.engine.scoring import token_logprobs
from flash.envs.task import Example, Score
from flash.train.algorithms.grpo import Grpo, advantages
from flash.train.algorithms.opd import Opd
from flash.train.algorithms.sft import Sft
from flash.train.data import Row
from flash.train.reporter import Reporter
from flash.train.rollouts import Rollouts
from flash.train.trainer import Trainer
from tests.tasks import make_spec
from tests.tiny import END, byte_tokenizer, plan, trained_policy, write_model

RENDERER = Renderer(byte_tokenizer())
ROW = Row(Example(0, "row 1", "q", [], []), [1, 70, 71], [Sample([1, 70, 71], [2], [1.0])])
HELLO = [*RENDERER.tokenizer.encode("hello"), END]


class Script:
    """A sampler and a task that give what they are told to."""

    def __init__(self, completions=(HELLO,), rewards=(1.0,)):
        self.completions, self.rewards, self.events = cycle(completions), cycle(rewards), []
        self.reporter = Reporter(self.events.append)
        self.rollouts = Rollouts(self, RENDERER, self, self.reporter)

    def generate(self, requests, temperature, seed):
        chosen = [next(self.completions) for _ in requests]
        return [Completion(tokens, [-5.0] * len(tokens), tokens[-1] != END) for tokens in chosen]

    def score(self, example, response):
        reward = next(self.rewards)
        return Score(reward, "Traceback: boom" if reward is None else None)


@pytest.fixture
def forward(tiny_model):
    return TreeForward(trained_policy(tiny_model), plan())


def weights_of(forward):
    return torch.cat([weight.detach().flatten() for weight in forward.policy.trainable().values()])


def test_advantages():
    assert advantages([1.0, 0.0, 0.5]) == [0.5, -0.5, 0.0]
    assert advantages([-1.0, -1.0, None]) == [0.0, 0.0, None]
    assert advantages([0.1] * 3) == [0.0] * 3
    assert advantages([None, None]) == [None, None]


def test_grpo_leaves_out_and_counts_what_was_not_scored():
    script = Script(rewards=[-1.0, -1.0, None, 1.0, 0.0, 0.5])
    samples, metrics = Grpo(TrainSpec(group_size=3), script.rollouts).batch([ROW, ROW], 0)
    assert [sample.weights[0] for sample in samples] == [0, 0, 0.5, -0.5, 0]
    assert all(sample.targets == HELLO for sample in samples)
    assert (metrics["reward"], metrics["reward_failures"], metrics["groups_without_signal"]) == (-0.1, 1, 1)


def test_a_run_stops_with_the_traceback_when_most_scoring_fails():
    with pytest.raises(ScoringError, match=r"failed for 6 of the last 8 answers(.|\n)*Traceback: boom"):
        Grpo(TrainSpec(group_size=8), Script(rewards=[None, None, None, 1.0]).rollouts).batch([ROW], 0)


def test_opd_weighs_whole_turns_by_teacher_minus_student(forward):
    cut_off, empty, garbled = HELLO[:-1], [END], [RENDERER.tokenizer.encode("é")[0], END]
    script, train = Script([HELLO, cut_off, empty, garbled]), TrainSpec(group_size=2, kl_penalty_coef=0.5)
    (sample,), metrics = Opd(train, script.rollouts, forward, script.reporter, False).batch([ROW, ROW], 0)
    (teacher,) = token_logprobs(forward, [sample])
    assert sample.targets == HELLO
    assert sample.weights == pytest.approx([0.5 * (logprob + 5) for logprob in teacher], abs=1e-5)
    assert (metrics["cut_off"], metrics["not_distilled"], metrics["groups_without_signal"]) == (1, 3, 1)


def test_a_step_without_signal_leaves_the_weights_alone(forward):
    script, spec = Script([HELLO, HELLO[2:]], [1.0, 0.0, 1.0, 1.0]), make_spec("grpo", dataset="d", reward="exact")
    trainer = Trainer(spec, 2, forward, Grpo(TrainSpec(group_size=2), script.rollouts), script.reporter)
    start = weights_of(forward)
    trainer.step(1, [ROW])
    moved = weights_of(forward)
    metrics = trainer.step(2, [ROW])
    assert not torch.equal(start, moved)
    assert torch.equal(moved, weights_of(forward))
    assert (metrics["grad_norm"], forward.policy.version) == (0, 1)
    assert metrics["sampler_gap"] > 0


def test_a_gradient_that_is_not_finite_is_never_applied(forward):
    script, start = Script(), weights_of(forward)
    trainer = Trainer(make_spec(dataset="d"), 9, forward, Sft(), script.reporter)
    poisoned = Row(ROW.example, ROW.prompt, [Sample([1, 70, 71], [2], [float("inf")])])
    assert trainer.step(1, [poisoned])["loss"] is None
    assert "step 1 was not applied" in script.events[-1].text
    trainer.step(2, [poisoned])
    with pytest.raises(InputError, match="3 steps in a row"):
        trainer.step(3, [poisoned])
    assert torch.equal(start, weights_of(forward))


@pytest.mark.parametrize("change", [{"weight_decay": 0.5}, {"max_grad_norm": 1e-9}, {"warmup_steps": 4}])
def test_optimizer_keys_act(tiny_model, change):
    results = []
    for train in ({}, change):
        forward = TreeForward(trained_policy(tiny_model), plan())
        Trainer(make_spec(dataset="d", train=train), 9, forward, Sft(), Script().reporter).step(1, [ROW])
        results.append(weights_of(forward))
    assert not torch.equal(*results)


def test_a_model_with_missing_weights_is_refused(tmp_path):
    config = write_model(tmp_path, "llama") / "config.json"
    config.write_text(config.read_text().replace('"num_hidden_layers": 2', '"num_hidden_layers": 3'))
    with pytest.raises(InputError, match="lacks 9 of its weights"):
        Policy.load(ModelSource(str(tmp_path)), "cpu")


def test_lora_targets(tiny_model):
    policy = Policy.load(ModelSource(str(tiny_model)), "cpu")
    with pytest.raises(InputError, match=r"`lm_head` is not one of .* q_proj"):
        policy.add_adapter(TrainSpec(lora_targets=["q_proj", "lm_head"]), 0)
    policy.add_adapter(TrainSpec(lora_targets=["q_proj"]), 0)
    assert {name.split(".")[4] for name in policy.trainable()} == {"q_proj"}


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "gpt2"])
def test_merged_weights_make_a_plain_model_into_the_policy(tmp_path, family):
    policy = trained_policy(write_model(tmp_path, family, num_experts=4, num_experts_per_tok=2))
    plain, tokens = Policy.load(ModelSource(str(tmp_path)), "cpu").model, torch.tensor([HELLO])
    expected = policy.model(tokens).logits
    assert not torch.allclose(plain(tokens).logits, expected, atol=1e-2)
    assert not plain.load_state_dict(dict(policy.merged_weights()), strict=False).unexpected_keys
    assert torch.allclose(plain(tokens).logits, expected, atol=1e-4)
    assert torch.equal(policy.model(tokens).logits, expected), "the base must stay untouched"
