"""A run's verdict from the trainer's own parts, with a function in place of each model."""

from flash.data.statistics import make_profile
from flash.engine.sampling.base import Completion
from flash.plan.catalog import MODELS
from flash.train.evaluation.evaluator import score_answers, with_crashes_confirmed
from flash.train.evaluation.verdicts import paired_cases, verdict_of
from flash.train.reporter import Reporter
from flash.train.rollouts.answer_limits import AnswerLimits
from flash.train.rollouts.generator import RolloutGenerator
from tests.support.harness.scripted import RENDERER, ScriptedSampler
from tests.support.models.tiny import END


class Answering(ScriptedSampler):
    """A sampler for which `answer(question)` is the text that follows the user's last turn."""

    def __init__(self):
        super().__init__(None)
        self.answer = None
        self.sampled = 0

    def step(self):
        ended = {}
        waiting = self.waiting
        self.waiting = {}
        for key, request in waiting.items():
            question = RENDERER.tokenizer.decode(request.prompt).rpartition("user\n")[2].partition("<|im_end|>")[0]
            tokens = [*RENDERER.tokenizer.encode(self.answer(question)), END][: request.max_tokens]
            ended[key] = Completion(tokens, [], cut_off=tokens[-1] != END)
            self.sampled += len(tokens)
        return ended


class Trial:
    def __init__(self, task, data):
        self.task = task
        self.data = data
        self.events = []
        self.sampler = Answering()
        profile = make_profile(data, None, task.multi_turn, MODELS["Qwen/Qwen3-0.6B"], None)
        self.limits = AnswerLimits.of(data.spec, profile, None)
        self.rollouts = RolloutGenerator(self.sampler, RENDERER, task, Reporter(self.events.append), profile.longest)

    def measure(self, answer):
        self.sampler.answer = answer
        outcomes = score_answers(self.rollouts, self.data.cases, self.limits, seed=0)
        return {self.data.case_ids[row.example.number]: one for row, one in zip(self.data.cases, outcomes, strict=True)}

    def judge(self, before, after):
        before = with_crashes_confirmed(self.rollouts, self.data, before)
        return verdict_of(self.data, paired_cases(self.data, before, after), step=1)

    def verdict(self, start, trained):
        return self.judge(self.measure(start), self.measure(trained))
