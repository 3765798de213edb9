"""A conversation: the model guesses a number, and is told after each guess whether to go higher or lower."""

import re

from flash.envs import (
    ChatMessage,
    EnvironmentEpisode,
    EnvironmentMultiTurn,
    EnvironmentStepResult,
    RewardResult,
    TaskExample,
)


class GuessTheNumber(EnvironmentMultiTurn):
    def start_episode(self, example: TaskExample, prompt_text: str) -> list[ChatMessage]:
        return [{"role": "user", "content": f"{example.input} Guess it. Answer with a number alone."}]

    def max_episode_turns(self, example: TaskExample) -> int:
        return 3

    def step_episode(
        self, example: TaskExample, messages: list[ChatMessage], assistant_response: str
    ) -> EnvironmentStepResult:
        """`messages` ends with the model's turn. `example` is this episode's own copy, so it can hold state."""
        guess = last_number(assistant_response)
        secret = example.record["secret"]
        if guess == secret:
            return EnvironmentStepResult(done=True)
        hint = "Answer with a number." if guess is None else "Higher." if guess < secret else "Lower."
        return EnvironmentStepResult(done=False, messages=[{"role": "user", "content": hint}])

    def score_episode(self, example: TaskExample, episode: EnvironmentEpisode) -> RewardResult:
        guesses = [last_number(turn.content) for turn in episode.turns if turn.role == "assistant"]
        nearness = [0.0 if guess is None else 1 / (1 + abs(guess - example.record["secret"])) for guess in guesses]
        # With credit_assignment = "per_turn", each guess is credited by itself.
        return RewardResult(nearness[-1], metadata={"per_turn_rewards": nearness})


def last_number(text: str) -> int | None:
    numbers = re.findall(r"[0-9]{1,9}", text)
    return int(numbers[-1]) if numbers else None


def load_environment() -> GuessTheNumber:
    """Add keyword arguments here, and set them under [environment.params]."""
    return GuessTheNumber()
