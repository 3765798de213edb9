"""Faults in losses and rewards that other trainers have had."""

from dataclasses import replace

import pytest

from flash.chat.model_source import ModelSource
from flash.chat.teacher_tokens import has_same_tokens
from flash.core.errors import ScoringError
from flash.engine.backend import Backend
from flash.engine.forward.packed import PackedForward
from flash.engine.forward.selection import make_forward
from flash.engine.logprobs import token_logprobs
from flash.engine.packing import make_packs
from flash.engine.sampling.transformers_sampler import TransformersSampler
from flash.spec.schema import TrainSpec
from flash.train.algorithms.grpo import Grpo
from flash.train.algorithms.opd import Opd
from flash.train.rollouts.episode import rollout_metrics
from flash.train.teachers.base import LocalTeacher
from tests.support.harness.scripted import RENDERER, scripted_stage
from tests.support.models.sample_trees import accumulate_gradients, group, loss_and_gradients, oracle, worst_error
from tests.support.models.tiny import END, byte_tokenizer, plan, trained_policy, write_model

REWARDS = """
import time

class Told:
    dataset = ["Hi"]

    def score_response(self, example, text):
        if text == "hang":
            time.sleep(600)
        if text == "down":
            raise ConnectionError("the judge is down")
        return None if text == "none" else 1 / 0 if text == "raise" else float(text)

def load_environment():
    return Told()
"""
CONVERSATION = """
from flash.envs import EnvironmentMultiTurn, EnvironmentStepResult

class Chat(EnvironmentMultiTurn):
    dataset = ["Hi"]

    def max_episode_turns(self, example):
        return 3

    def step_episode(self, example, messages, response):
        return EnvironmentStepResult(False, [{"role": "user", "content": "Go on."}])

    def score_episode(self, example, episode):
        return len(episode.response_text)

def load_environment():
    return Chat()
"""


@pytest.fixture
def forward(tiny_model):
    return PackedForward(trained_policy(tiny_model), plan())


def grpo_on(stage, *answers):
    rollouts = stage.rollouts(lambda episode, turn: answers[episode])
    return Grpo(TrainSpec(group_size=len(answers), max_completion_tokens=9), rollouts).batch(stage.data.rows, 0)


def test_answers_of_1_and_9_tokens_weigh_the_same_in_one_batch_or_two(forward):
    samples = [replace(group(5, 1, length, seed=length)[0], sampler_logprobs=None) for length in (1, 9)]
    expected_loss, expected = oracle(forward.policy, samples)
    assert [len(make_packs(samples, limit)) for limit in (64, 8)] == [1, 2]
    for limit in (64, 8):
        loss, gradients = loss_and_gradients(PackedForward(forward.policy, plan(limit)), samples)
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        assert worst_error(gradients, expected) < 1e-5


def test_no_state_leaks_from_one_row_to_the_next_on_a_linear_attention_model(tmp_path):
    sizes = {
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }
    folder = write_model(tmp_path, "qwen3_5_text", layer_types=["linear_attention", "full_attention"], **sizes)
    forward = make_forward(trained_policy(folder), plan())
    a, b = sorted((group(12, 1, 6, seed)[0] for seed in (1, 2)), key=lambda sample: sample.tokens)
    (alone,) = token_logprobs(forward, [b])
    (_, packed) = token_logprobs(forward, [a, b])
    joined = replace(b, tokens=a.tokens + b.tokens, trained=[len(a.tokens) + at for at in b.trained])
    assert packed == pytest.approx(alone, abs=1e-5)
    assert token_logprobs(forward, [joined])[0] != pytest.approx(alone, abs=1e-2), "a leak should show"


@pytest.mark.parametrize("failure", ["none", "nan", "down"])
def test_an_unscored_answer_is_left_out_and_counted_and_is_not_a_zero(tmp_path, failure):
    with scripted_stage(tmp_path, REWARDS, timeout_seconds=1) as stage:
        samples, metrics, _ = grpo_on(stage, "-1", "-1", failure)
    assert [set(sample.weights) for sample in samples] == [{0.0}, {0.0}]
    assert (metrics["reward"], metrics["reward_failures"], metrics["groups_without_signal"]) == (-1, 1, 1)


@pytest.mark.parametrize("failure", ["raise", "hang"])
def test_an_answer_that_fails_the_scorer_is_as_bad_as_the_worst(tmp_path, failure):
    with scripted_stage(tmp_path, REWARDS, timeout_seconds=1) as stage:
        samples, metrics, _ = grpo_on(stage, "-1", "2", failure)
    assert [set(sample.weights) for sample in samples] == [{-1.0}, {2.0}, {-1.0}]
    assert (metrics["reward"], metrics["reward_failures"], metrics["reward_crashes"]) == (0, 0, 1)


def test_a_run_in_which_most_scoring_fails_stops_with_the_traceback(tmp_path):
    message = r'failed for 6 of the last 8 answers(.|\n)*File "environment.py", line \d+(.|\n)*ConnectionError'
    with scripted_stage(tmp_path, REWARDS) as stage, pytest.raises(ScoringError, match=message):
        grpo_on(stage, *["down", "down", "down", "1"] * 2)


def test_equal_rewards_give_advantages_of_exactly_zero(tmp_path):
    with scripted_stage(tmp_path, REWARDS) as stage:
        samples, metrics, _ = grpo_on(stage, "0.1", "0.10", "0.100")
    assert {weight for sample in samples for weight in sample.weights} == {0.0}
    assert (len(samples), metrics["groups_without_signal"]) == (3, 1)


def test_sampler_and_trainer_agree_at_temperature_0_6_over_several_turns(tmp_path, forward):
    with scripted_stage(tmp_path, CONVERSATION) as stage:
        rollouts = replace(stage.rollouts(None), sampler=TransformersSampler(forward.policy, {END}, 4096))
        train = TrainSpec(group_size=4, temperature=0.6, max_completion_tokens=8)
        samples, metrics, _ = Grpo(train, rollouts).batch(stage.data.rows, 0)
    assert (metrics["turns"], len(samples)) == (3, 4)
    assert accumulate_gradients(forward, samples, 0.6).sampler_gap < 1e-5
    assert accumulate_gradients(forward, samples, 1.0).sampler_gap > 0.1, "unscaled log-probs should show"


def test_a_teacher_is_compared_by_token_map_and_used_directly_when_it_only_pads_more(tmp_path):
    shuffled = write_model(tmp_path / "shuffled", tokenizer=byte_tokenizer(reverse=True))
    assert not has_same_tokens(RENDERER, ModelSource(str(shuffled)))
    padded = write_model(tmp_path / "padded", vocab_size=320)
    assert has_same_tokens(RENDERER, ModelSource(str(padded)))
    teacher = PackedForward(trained_policy(padded), plan())
    with scripted_stage(tmp_path, CONVERSATION) as stage:
        train = TrainSpec(kl_penalty_coef=0.5, max_completion_tokens=20)
        (sample,), _, _ = Opd(train, stage.rollouts(lambda *_: "hello"), LocalTeacher(Backend(teacher))).batch(
            stage.data.rows, 0
        )
    assert RENDERER.as_seen(sample.targets) == "hello<|im_end|>" * 3
    assert sample.weights == pytest.approx([0.5 * (p + 5) for p in token_logprobs(teacher, [sample])[0]], abs=1e-5)


@pytest.mark.parametrize(
    "broken", ["much too long", "", [RENDERER.tokenizer.encode("é")[0], END]], ids=["cut off", "empty", "garbled"]
)
def test_a_broken_student_turn_is_recorded_and_counted_ends_the_episode_and_is_not_distilled(tmp_path, forward, broken):
    with scripted_stage(tmp_path, CONVERSATION) as stage:
        rollouts = stage.rollouts(lambda episode, turn: ["fine", broken, "never"][turn])
        train = TrainSpec(kl_penalty_coef=1.0, max_completion_tokens=8)
        (sample,), metrics, (episode,) = Opd(train, rollouts, LocalTeacher(Backend(forward))).batch(stage.data.rows, 0)
    assert [turn.is_whole for turn in episode.turns] == [True, False]
    assert RENDERER.as_seen(sample.targets) == "fine<|im_end|>"
    assert (metrics["not_distilled"], metrics["cut_off"]) == (1, broken == "much too long")
    assert rollout_metrics([episode], multi_turn=True, group_size=1)["turns"] == 2
