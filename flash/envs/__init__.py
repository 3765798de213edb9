"""The API that an `environment.py` is written against. docs/reference/environments.md describes it."""

from flash.core.messages import Message as ChatMessage
from flash.envs.api import (
    Environment,
    EnvironmentEpisode,
    EnvironmentMultiTurn,
    EnvironmentSingleTurn,
    EnvironmentStepResult,
    EnvironmentTurn,
    RewardMetric,
    RewardResult,
    TaskExample,
    target_messages,
)
from flash.envs.datasets import Dataset, load_dataset, load_records, load_task_examples, task_example_from_record
from flash.envs.evaluations import BaseEvalSuite, EnvironmentEvalSuite, EvalCase, EvalResult, EvalSuite
from flash.envs.sandbox.runner import CodeResult, SandboxUnavailableError, run_code

__all__ = [
    "BaseEvalSuite",
    "ChatMessage",
    "CodeResult",
    "Dataset",
    "Environment",
    "EnvironmentEpisode",
    "EnvironmentEvalSuite",
    "EnvironmentMultiTurn",
    "EnvironmentSingleTurn",
    "EnvironmentStepResult",
    "EnvironmentTurn",
    "EvalCase",
    "EvalResult",
    "EvalSuite",
    "RewardMetric",
    "RewardResult",
    "SandboxUnavailableError",
    "TaskExample",
    "load_dataset",
    "load_records",
    "load_task_examples",
    "run_code",
    "target_messages",
    "task_example_from_record",
]
