"""The limit on a row's text. docs/data-files.md states it."""

from dataclasses import replace

from flash.data.task import Example

# About a million tokens, and over a hundred characters for each token of the longest context.
MOST_TEXT = 4_000_000
TOO_MUCH_TEXT = f"over the limit of {MOST_TEXT:,} characters of text"


def within_limit(example: Example) -> Example:
    """The example, or a small one with a flaw if it has too much text. Images do not count."""
    size = len(repr(example.tools)) if example.tools else 0
    for message in example.prompt + example.answer:
        size += len(message["content"])
        if len(message) > 2:
            size += len(repr([value for key, value in message.items() if key != "content"]))
    if max(size, len(example.input), len(example.reference or "")) <= MOST_TEXT:
        return example
    emptied = replace(example, prompt=[], answer=[], tools=(), earlier_turns=0, reference=None)
    return replace(emptied, input=example.input[:MOST_TEXT], flaw=TOO_MUCH_TEXT)
