"""A chat template that gives training's tokens wherever it is loaded.

It is the base's own, after a preamble that does in Jinja what `Template.render` does in Python.
"""

import json
from collections.abc import Mapping
from importlib.resources import files

from flash.chat.renderer import Renderer
from flash.chat.template_fallbacks import HOW_TO_CALL, TOOLS_HEADING
from flash.core.messages import IMAGE
from flash.core.prompting import Prompting

_DATE_DIRECTIVES = ("%-d", "%-m", *(f"%{letter}" for letter in "aAbBdeFHIjmMpSyY"))


def exported_template(renderer: Renderer, prompting: Prompting) -> str:
    """It holds the system prompt, for a conversation that brings none, but no tool."""
    own = _as_one_template(renderer.tokenizer.chat_template)
    directives = _DATE_DIRECTIVES if "strftime_now" in own else ()
    training = {
        "system": prompting.system or "",
        "tool_keys": prompting.tool_keys,
        "thinking": renderer.thinking,
        **renderer.template.traits,
        "tools_heading": TOOLS_HEADING,
        "how_to_call": HOW_TO_CALL,
        "date": {directive: renderer.template.today.strftime(directive) for directive in directives},
        "media_mark": IMAGE,
    }
    # Jinja reads this as the same values, so a text stays text. It would not join an escaped surrogate pair.
    settings = json.dumps(training, ensure_ascii=False, indent=4)
    preamble = (files("flash.chat") / "exported_template.jinja").read_text(encoding="utf-8")
    return f"{{%- set training = {settings} %}}\n{preamble}{own}"


def _as_one_template(templates: str | Mapping[str, str]) -> str:
    """Some tokenizers have one for conversations with tools, and one for the rest."""
    if isinstance(templates, str):
        return templates
    if "tool_use" not in templates:
        return templates["default"]
    # Jinja drops a template's last line break.
    with_tools = templates["tool_use"].removesuffix("\n")
    without_tools = templates["default"].removesuffix("\n")
    return f"{{% if tools %}}\n{with_tools}{{%+ else %}}\n{without_tools}{{%+ endif %}}"
