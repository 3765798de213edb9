"""The API that an `environment.py` is written against. docs/environments.md describes it."""

from flash.envs.api import EnvironmentSingleTurn, RewardResult, TaskExample

__all__ = ["EnvironmentSingleTurn", "RewardResult", "TaskExample"]
