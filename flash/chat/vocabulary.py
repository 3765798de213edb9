"""Whether a teacher reads the student's tokens as the student does."""

from flash.chat.renderer import Renderer
from flash.chat.source import ModelSource
from flash.core.errors import InputError


def require_same_tokens(student: Renderer, teacher: ModelSource) -> None:
    """Token maps are compared, not sizes: equal sizes can hide other ids, and padding changes nothing."""
    from transformers import AutoTokenizer

    ours, theirs = student.tokenizer.get_vocab(), teacher.load(AutoTokenizer).get_vocab()
    differing = [token for token, number in ours.items() if theirs.get(token) != number]
    if differing:
        raise InputError(
            f"train.teacher_model: `{teacher.name}` has another tokenizer than the student ({len(differing):,} of "
            f"{len(ours):,} tokens differ); choose a teacher of the student's family"
        )
