"""Reads the template that a spec's `chat_template` names. A run stores its text, and so needs no file later."""

from pathlib import Path

from flash.chat.model_source import ModelSource
from flash.common.text import read_text
from flash.core.errors import InputError
from flash.spec.schema import RunSpec, is_template_text
from flash.spec.validation import stored_spec


def with_template_text(spec: RunSpec) -> RunSpec:
    """The spec with the template's own text in place of a file or a model."""
    named = spec.chat_template
    if not named or is_template_text(named):
        return spec
    from flash.chat.export_files import unwrapped_template  # It brings the renderer, which most commands do without.

    try:
        if Path(named).is_absolute() and Path(named).is_file():
            text = read_text(Path(named), named)
        else:
            text = _template_of(ModelSource(named, trust_remote_code=spec.trust_remote_code))
    except InputError as error:
        raise InputError(f"chat_template: {error}") from None
    text = unwrapped_template(text)
    if not is_template_text(text):
        raise InputError(f"chat_template: {named} holds no Jinja template")
    stored_spec(spec.run_spec.to_tables() | {"chat_template": text}, lambda _: named)  # It may be too long.
    return spec.model_copy(update={"chat_template": text})


def _template_of(source: ModelSource) -> str:
    from flash.chat.export_files import as_one_template

    templates = source.load_tokenizer(for_images=True).chat_template
    if not templates:
        raise InputError(f"the model `{source.name}` has no chat template")
    return as_one_template(templates)
