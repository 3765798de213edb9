"""Runs a chat template's Jinja quickly."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from jinja2 import Template
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import SandboxedEnvironment

from flash.core.messages import Message, Tool

_DICT_ATTRIBUTES = frozenset(dir(dict))
# These are numbers and flags, which the sandbox always allows.
_LOOP_COUNTERS = frozenset({"first", "last", "index", "index0", "revindex", "revindex0", "length"})


class CompiledTemplate:
    """Gives the text of `apply_chat_template`, which spends most of a short conversation's time on setting up."""

    def __init__(self, tokenizer: Any, settings: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._variables = tokenizer.special_tokens_map | settings | {"documents": None}
        self._templates: dict[bool, Template] = {}
        self._compiled = cache(self._compile)

    def render(self, messages: Sequence[Message], tools: Sequence[Tool], open_turn: bool, **variables: Any) -> str:
        """Raises what the template raises."""
        if not messages:
            raise ValueError("a chat template needs at least one message")
        offered = list(tools) if tools else None
        template = self._templates.get(bool(tools))
        if template is None:  # A tokenizer may have another template for tools.
            template = self._compiled(self._tokenizer.get_chat_template(None, offered))
            self._templates[bool(tools)] = template
        # As `Template.render`, which would copy the variables four times.
        given = dict(template.globals, messages=messages, tools=offered, add_generation_prompt=open_turn)
        given |= variables
        return "".join(template.root_render_func(Context(template.environment, given, None, template.blocks)))

    def _compile(self, source: str) -> Template:
        from transformers.utils.chat_template_utils import _compile_jinja_template

        sandbox = _compile_jinja_template("").environment.overlay()
        _remember_rulings(sandbox)
        _shorten_lookups(sandbox)
        template = sandbox.from_string(source)
        template.globals = {**template.globals, **self._variables}  # Jinja's ChainMap is slow to copy.
        return template


def _remember_rulings(sandbox: SandboxedEnvironment) -> None:
    """The sandbox rules by the owner's type and the name alone, and slowly."""
    is_safe = sandbox.is_safe_attribute
    rulings: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(owner: Any, name: str, value: Any) -> bool:
        key = type(owner), name
        if key not in rulings:
            rulings[key] = is_safe(owner, name, value)
        return rulings[key]

    vars(sandbox)["is_safe_attribute"] = is_safe_attribute


def _shorten_lookups(sandbox: SandboxedEnvironment) -> None:
    """`loop.first` and `message.role` are looked up for each message, and need no ruling."""
    look_up = sandbox.getattr

    def get_attribute(owner: Any, name: str) -> Any:
        kind = type(owner)
        if kind is LoopContext and name in _LOOP_COUNTERS:
            return getattr(owner, name)
        if kind is dict and name in owner and name not in _DICT_ATTRIBUTES:
            return owner[name]
        return look_up(owner, name)

    vars(sandbox)["getattr"] = get_attribute
