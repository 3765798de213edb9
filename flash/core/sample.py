"""All that the trainer sees of an example."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sample:
    tokens: list[int]
    trained: list[int]
    """Ascending indexes into `tokens`. Never 0: nothing predicts the first token."""
    weights: list[float]
    """One for each trained token."""
    sampler_logprobs: list[float] | None = None
    """One for each trained token, where the tokens were sampled."""

    @property
    def inputs(self) -> list[int]:
        """What the model reads: the last trained token is only predicted."""
        return self.tokens[: self.trained[-1]]

    @property
    def targets(self) -> list[int]:
        return [self.tokens[index] for index in self.trained]
