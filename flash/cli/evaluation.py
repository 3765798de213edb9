"""Plays a run's held-out cases between its environment, on this machine, and a deployed model."""

import random
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from flash.cli.output import console
from flash.cli.preflight.judge import find_judge_key, spend_of
from flash.client import Client
from flash.common.model_api.client import CallingRun
from flash.common.model_api.meter import Meter
from flash.common.secrets import find_secrets
from flash.common.workspace import Workspace
from flash.core.deployments import Deployment
from flash.core.errors import CapError, InputError, did_you_mean
from flash.core.events import Event
from flash.core.messages import Message, Tool, answer_of
from flash.core.reward_parts import mean_parts
from flash.core.verdict import Case, Verdict
from flash.core.wire import CASES_FILE, RemainingBudget
from flash.core.wording import counted
from flash.data.tables.rows import Row
from flash.data.task import Example
from flash.envs.judge.task import JudgedTask
from flash.envs.loading import open_task
from flash.results.run_verdicts import verdict_on
from flash.spec.loading import load_environment_spec
from flash.spec.validation import stored_spec
from flash.train.reporter import Reporter
from flash.train.rollouts.chat_actor import play_through
from flash.train.rollouts.episode import Episode

HELD_OUT = "held-out"
Result = dict[str, Any]


class DeploymentEvaluation:
    """`flash env eval` for one deployment."""

    def __init__(self, client: Client, deployment: Deployment, settings: dict[str, Any], concurrency: int) -> None:
        self._client = client
        self._deployment = deployment
        self._settings = settings
        self._concurrency = concurrency
        self._run = client.run(deployment.checkpoint.partition("/")[0])

    def run(self, params: list[str], split: str | None, suite: str | None, most: int | None) -> Result:
        spec = stored_spec(self._run.spec)
        deployment = self._deployment
        overrides = [f"environment.params.{text}" for text in params]
        if split:
            overrides.append(f"environment.params.split={split}")
        if overrides:
            if not spec.environment.id:
                raise InputError(f"--param and --split are for an environment.py, and {self._run.id} has only data")
            given = {"id": "any", "params": spec.environment.params}
            changed = {"params": load_environment_spec(Path("TARGET"), given, overrides).params}
            spec = spec.model_copy(update={"environment": spec.environment.model_copy(update=changed)})
        with TemporaryDirectory(prefix="flash-") as scratch:
            workspace = Workspace(Path(scratch))
            self._client.download(deployment.package, workspace.package)
            secrets = find_secrets(spec.environment.secrets, [Path.cwd()])
            workspace.write_secrets(secrets | find_judge_key(spec.environment, [Path.cwd()]))
            with closing(open_task(spec, workspace)) as task:
                self._task = task
                if isinstance(task, JudgedTask):
                    task.judge.api.caller = CallingRun(meter=self._meter())
                if spec.info.preferences:
                    suites = self._reward_suite(spec.environment.reward, workspace.root)
                else:
                    suites = self._suites(split, None if overrides else self._judged(workspace.root))
                if suite and suite not in suites:
                    advice = did_you_mean(suite, suites) or f"; it has {', '.join(suites)}"
                    raise InputError(f"--suite: {self._run.id} has no suite `{suite}`{advice}")
                chosen = {name: _sample(cases, most) for name, cases in suites.items() if suite in (None, name)}
                results = [self._score(name, cases) for name, cases in chosen.items()]
                if isinstance(task, JudgedTask):
                    console.note(spend_of(task.judge))
        # A verdict says nothing of other cases than its own.
        verdicts = {} if overrides or most else self._verdicts()
        for one in results:
            verdict = verdicts.get(one["name"])
            one["verdict"] = verdict.after if verdict else None
            one["caveats"] = verdict.caveats if verdict else []
        ok = not any(one["errors"] for one in results)
        return {"ok": ok, "model": deployment.model, "checkpoint": deployment.checkpoint, "suites": results}

    def _meter(self) -> Meter:
        """The judge may cost as much here as the whole run was allowed to."""
        usd = self._run.caps.max_cost_usd
        return Meter(None if usd is None else RemainingBudget(usd=usd, hourly_usd=0))

    def _verdicts(self) -> dict[str, Verdict]:
        """Those on the deployed checkpoint, by suite."""
        own = verdict_on(self._run, self._client.checkpoint(self._deployment.checkpoint))
        found = [own, *own.suites] if own else []
        return {x.metric.removeprefix("suite ") if x.metric.startswith("suite ") else HELD_OUT: x for x in found}

    def _judged(self, folder: Path, suite: str | None = None) -> Counter[tuple[str, str | None]] | None:
        """The held-out cases of the run's verdict, or those of one of its suites."""
        if not (digest := self._run.verdict_files.get(CASES_FILE)):
            return None
        file = folder / CASES_FILE
        self._client.download(digest, file)
        cases = map(Case.model_validate_json, file.read_bytes().splitlines())
        return Counter((case.input, case.expected) for case in cases if case.suite == suite)

    def _reward_suite(self, reward: str | None, folder: Path) -> dict[str, list[Example]]:
        """Of DPO and KTO. Their own metric needs the reference model's log-probs, which an endpoint lacks."""
        judged = reward and self._judged(folder, reward)
        if not (reward and judged):
            raise InputError(f"there is nothing to score: {self._run.id} has no verdict on an environment.reward")
        examples = self._task.eval or self._task.train
        cases = {(repr(one.prompt), one.expected): one for one in examples if (one.input, one.expected) in judged}
        return {reward: [replace(case, suite=reward) for case in cases.values()]}

    def _suites(self, split: str | None, judged: Counter[tuple[str, str | None]] | None) -> dict[str, list[Example]]:
        task = self._task
        suites = dict[str, list[Example]]()
        if task.has_reward:
            suites[split or HELD_OUT] = task.train if split else task.eval or []
        if task.has_reward and judged:
            suites[HELD_OUT] = []
            for example in task.eval or task.train:
                key = example.input, example.expected
                if judged[key] > 0 and not example.drop_reason:
                    judged[key] -= 1
                    suites[HELD_OUT].append(example)
        for example in (example for example in task.examples if example.suite):
            suites.setdefault(str(example.suite), []).append(example)
        usable = {name: [case for case in cases if not case.drop_reason] for name, cases in suites.items()}
        suites = {name: cases for name, cases in usable.items() if cases}
        if not suites:
            lack = "no held-out cases; name some with --split" if task.has_reward else "no reward, and no suites"
            raise InputError(f"there is nothing to score: {self._run.id} has {lack}")
        return suites

    def _chat(self, messages: list[Message], tools: list[Tool]) -> dict[str, Any]:
        """By the deployment's id, so that a name which moves meanwhile cannot mix two checkpoints."""
        settings = self._settings | {"return_token_ids": True, "add_system_prompt": False, "tools": tools}
        return self._client.chat(self._deployment.id, messages, **settings)

    def _score(self, name: str, examples: list[Example]) -> Result:
        rows = [Row(example, [], []) for example in examples]
        with console.status(f"{name}: waiting for {self._deployment.model}") as status:

            def show_progress(event: Event) -> None:
                if event.kind == "progress" and event.detail:
                    status.update(console.text(f"{name}: {event.detail}"))

            try:
                episodes = play_through(self._chat, self._task, rows, Reporter(show_progress), self._concurrency)
            except CapError as error:
                raise CapError(f"{error} of the run's cost cap; score fewer cases with --max-cases") from None
        scored = [episode.score for episode in episodes if episode.score.value is not None]
        return {
            "name": name,
            "score": fmean(score.value or 0.0 for score in scored) if scored else None,
            "parts": mean_parts(score.parts for score in scored),
            "cases": len(episodes),
            "errors": len(episodes) - len(scored),
            "crashed": sum(score.crashed for score in scored),
            "cut_off": sum(episode.cut_off for episode in episodes),
            "results": list(map(_result, episodes)),
        }


def _result(episode: Episode) -> Result:
    example = episode.row.example
    return {
        "input": example.input,
        "prompt": episode.prompt,
        "expected": example.expected,
        "answer": answer_of(episode.turns[-1].reply.message) if episode.turns else None,
        "cut_off": episode.cut_off,
        "score": episode.score.value,
        "parts": episode.score.parts,
        "reason": episode.score.reason,
        "crashed": episode.score.crashed,
        "error": episode.score.error,
    }


def show(result: Result) -> None:
    """The scores as a table, with their caveats and first failures."""
    console.say(f"{result['model']} is {result['checkpoint']}.")
    rows = [
        [
            x["name"],
            f"{x['cases']:,}",
            console.number(x["score"]),
            console.number(x["verdict"]),
            x["cut_off"],
            x["crashed"],
            x["errors"],
        ]
        for x in result["suites"]
    ]
    console.print_table(["suite", "cases", "score", "run's verdict", "cut off", "crashed", "errors"], rows)
    for one in result["suites"]:
        if one["parts"]:
            console.say(f"The parts of {one['name']}, on average: {console.named_numbers(one['parts'])}.")
        for caveat in one["caveats"]:
            console.say(f"In the run's verdict on {one['name']}: {caveat}.", "yellow")
    cases = [case for one in result["suites"] for case in one["results"]]
    if crashes := [case["error"] for case in cases if case["crashed"]]:
        answers = counted(len(crashes), "answer")
        console.warn(f"{answers} made the scorer fail, and got the lowest score. The first:\n{crashes[0]}")
    if errors := [case["error"] for case in cases if case["score"] is None]:
        console.error(f"{counted(len(errors), 'case')} could not be scored. The first:\n{errors[0]}")


def _sample(examples: list[Example], most: int | None) -> list[Example]:
    """Never the head of a file, which may be sorted."""
    chosen = random.Random(0).sample(examples, most) if most and most < len(examples) else examples
    return sorted(chosen, key=lambda example: example.number)
