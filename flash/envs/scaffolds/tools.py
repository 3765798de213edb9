"""A task with a tool. Flash shows the tool to the model and runs its calls; a turn without one is the answer."""

import re

from flash.envs import EnvironmentEpisode, EnvironmentMultiTurn, RewardResult, TaskExample


def multiply(a: int, b: int) -> int:
    """Multiply two whole numbers.

    Args:
        a: The first.
        b: The second.
    """
    return int(a) * int(b)  # A model may pass anything. What is raised here goes back to it as the result.


class Products(EnvironmentMultiTurn):
    tools = (multiply,)

    def max_episode_turns(self, example: TaskExample) -> int:
        return 3

    def score_episode(self, example: TaskExample, episode: EnvironmentEpisode) -> RewardResult:
        product = str(example.record["product"])
        asked_well = any(turn.role == "tool" and turn.content == product for turn in episode.turns)
        answered = re.findall(r"[0-9]+", episode.response_text.replace(",", ""))[-1:] == [product]
        return RewardResult(0.25 * asked_well + 0.75 * answered)


def load_environment() -> Products:
    """Add keyword arguments here, and set them under [environment.params]."""
    return Products()
