"""How long a held-out answer may be. The user's limit binds it. At one that Flash chose, it gets more room."""

from dataclasses import dataclass
from typing import Literal

from flash.core.messages import Reply
from flash.core.profile import Profile
from flash.data.tables.rows import Row
from flash.plan.answer_lengths import context_binds, most_answer_tokens, must_equal_reference
from flash.spec.schema import RunSpec
from flash.train.rollouts.episode import Episode

# A CPU takes minutes for as many, so it waits for this share of them.
CPU_SHARE = 0.25
SECOND_TRY_TOKENS = 512
GROWTH = 4
# An answer loops if its later half, of at least this many tokens, is one stretch said several times.
LOOP_TOKENS = 128
LOOP_REPEATS = 3

Owner = Literal["user", "flash"]


@dataclass(frozen=True)
class AnswerLimits:
    """The limits on a held-out episode, and whose they are."""

    first_tokens: int
    """For a turn's first try."""
    most_tokens: int
    context: int
    turn_owner: Owner
    context_owner: Owner
    must_equal_reference: bool

    @classmethod
    def of(cls, spec: RunSpec, profile: Profile, positions: int | None, on_cpu: bool = False) -> "AnswerLimits":
        context = profile.longest_sampled
        # The model's own limit is as little Flash's choice as the user's is.
        is_users = context_binds(spec, profile.multi_turn) and context >= spec.train.max_context_tokens
        return cls(
            first_tokens=profile.turn_tokens,
            most_tokens=most_answer_tokens(spec, profile.turn_tokens, CPU_SHARE if on_cpu else 1),
            context=context,
            turn_owner="user" if spec.user_set("max_completion_tokens") else "flash",
            context_owner="user" if is_users or context == positions else "flash",
            must_equal_reference=must_equal_reference(spec),
        )

    def more_tokens(self, row: Row, tokens: list[int], reply: Reply) -> int:
        """For another try at a turn that was cut off; no more than it had, if that would be of no use."""
        if self._is_hopeless(row, tokens, reply):
            return len(tokens)
        return min(self.most_tokens, max(GROWTH * len(tokens), SECOND_TRY_TOKENS))

    def owner(self, episode: Episode) -> Owner | None:
        """Whose limit cut the episode short, if one did."""
        owners = {self.context_owner} if episode.out_of_room else set()
        for turn in episode.turns:
            tokens = turn.completion.tokens
            owner = self.turn_owner if len(tokens) >= self.most_tokens else self.context_owner
            if turn.completion.cut_off and (owner == "user" or not self._is_hopeless(episode.row, tokens, turn.reply)):
                owners.add(owner)
        return "flash" if "flash" in owners else next(iter(owners), None)

    def _is_hopeless(self, row: Row, tokens: list[int], reply: Reply) -> bool:
        if self.must_equal_reference and not row.example.tools:
            return not (row.example.expected or "").startswith(reply.message["content"].strip().rstrip("\ufffd"))
        return is_looping(tokens)


def is_looping(tokens: list[int]) -> bool:
    """Greedy decoding does not leave such a loop."""
    tail = tokens[len(tokens) // 2 :]
    if len(tail) < LOOP_TOKENS:
        return False
    return any(tail[period:] == tail[:-period] for period in range(1, len(tail) // LOOP_REPEATS + 1))
