"""How long a held-out answer may grow, which both the quote and the evaluation follow."""

from flash.spec.schema import RunSpec

# Where Flash stops waiting for an answer's end. The verdict then allows for any score.
MOST_TOKENS = 2048
MOST_THINKING_TOKENS = 8192


def longest_case(spec: RunSpec, longest: int, turn_tokens: int, multi_turn: bool, positions: int | None) -> int:
    """The tokens that a held-out episode may grow to, where `longest` has room for turns of `turn_tokens`."""
    extra = most_answer_tokens(spec, turn_tokens) - turn_tokens
    wanted = longest + (2 * max(extra, MOST_TOKENS) if multi_turn else extra)
    if context_binds(spec, multi_turn):
        wanted = min(wanted, spec.train.max_context_tokens)
    return min(wanted, positions or wanted)


def most_answer_tokens(spec: RunSpec, turn_tokens: int, share: float = 1) -> int:
    """The limit of one held-out answer. `share` scales Flash's own."""
    if spec.user_set("max_completion_tokens"):
        return turn_tokens
    return max(2 * turn_tokens, int(share * (MOST_THINKING_TOKENS if spec.thinking else MOST_TOKENS)))


def context_binds(spec: RunSpec, multi_turn: bool) -> bool:
    """Whether `max_context_tokens` ends a held-out episode. In single-turn SFT it only filters the rows."""
    return spec.user_set("max_context_tokens") and (spec.has_rollouts or multi_turn)


def must_equal_reference(spec: RunSpec) -> bool:
    """Whether only the reference's own text scores."""
    return spec.environment.reward == "exact" and not spec.thinking
