"""`structured_outputs`: its spellings, what is sampled under it, and what is learnt from that."""

import json
import pickle
import re
from dataclasses import replace

import pytest
import torch

from flash.chat.grammar import Grammar
from flash.core.errors import InputError
from flash.core.sample import Sample, is_forced
from flash.core.structured_outputs import StructuredOutputs
from flash.engine.forward.selection import make_forward
from flash.engine.logprobs import reverse_kl, token_entropies
from flash.engine.sampling.base import SampleRequest
from flash.engine.sampling.transformers_sampler import TransformersSampler
from flash.spec.validation import parse_spec
from tests.support.harness.scripted import generate
from tests.support.models.sample_trees import accumulate_gradients, loss_and_gradients, take_gradients, worst_error
from tests.support.models.tiny import END, byte_tokenizer, plan, trained_policy, write_model
from tests.train.test_spec_keys import attempt

SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
TOKENIZER = byte_tokenizer()


def parsed(value, algorithm="grpo"):
    environment = {"dataset": "rows.jsonl", "reward": "exact"}
    tables = {"model": "m", "algorithm": algorithm, "environment": environment, "train": {"structured_outputs": value}}
    return parse_spec(tables)


def accepts(form, text, prompt="", thinking=False, tokenizer=TOKENIZER):
    grammar = Grammar(StructuredOutputs.model_validate(form), tokenizer, {END}, thinking)
    grammar.check()
    matcher = pickle.loads(pickle.dumps(grammar)).matcher(tokenizer.encode(prompt))
    for token in [*tokenizer.encode(text), END]:
        if not matcher.mask()[token // 8] >> token % 8 & 1:
            return False
        matcher.consume(token)
    return True


@pytest.mark.parametrize(
    "value",
    [
        *(SCHEMA, json.dumps(SCHEMA), {"json": SCHEMA}, {"schema": json.dumps(SCHEMA)}, {"json_schema": SCHEMA}),
        {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}},
    ],
)
def test_every_spelling_of_a_schema_is_stored_as_one(value):
    spec = parsed(value)
    assert spec.to_tables()["train"]["structured_outputs"] == {"json": SCHEMA}
    assert parse_spec(spec.to_tables()) == spec


def test_false_asks_for_nothing_and_a_schema_keeps_its_own_falses():
    assert parsed(False, "sft").train.structured_outputs is None
    schema = SCHEMA | {"additionalProperties": False, "properties": {"ok": {"const": None}}}
    assert parsed(json.dumps(schema)).to_tables()["train"]["structured_outputs"] == {"json": schema}


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (True, "should be a JSON schema"),
        ("{", "not JSON"),
        ({}, "exactly one of"),
        ({"regex": "a", "choices": ["b"]}, "exactly one of"),
        ({"regexp": "a"}, "unknown key `regexp`"),
        ({"json": {"typ": "integer"}}, "schema with none of"),
        ({"choice": []}, "structured_outputs"),
        ({"choice": [1]}, "valid string"),
        ({"regex": "a", "disable_any_whitespace": True}, "are for JSON"),
    ],
)
def test_a_wrong_form_is_named(value, cause):
    with pytest.raises(InputError, match=cause):
        parsed(value)


@pytest.mark.parametrize("form", [{"regex": "(a"}, {"type": "whole"}, {"type": "string", "not": {"const": "a"}}])
def test_a_form_that_cannot_be_enforced_is_refused_in_one_line(form):
    with pytest.raises(InputError, match=r"^structured_outputs cannot be enforced: [^\n]+$"):
        accepts(form, "")


@pytest.mark.parametrize(
    ("form", "good", "bad"),
    [
        ({"choice": ['a"|"b', "é\n/"]}, "é\n/", "b"),
        ({"regex": r"\d+/\d+"}, "3/14", "3/"),
        ({"json_object": True}, '{"a": [1]}', "[1]"),
        ({"type": "json_object"}, "{}", "1"),
        ({"choice": ["a\u2028\x7f"]}, "a\u2028\x7f", "a"),
        (SCHEMA, '{"ok": true, "more": 1}', '{"ok": 1}'),
        ({"json": SCHEMA, "disable_additional_properties": True}, '{"ok": true}', '{"ok": true, "more": 1}'),
        ({"json": SCHEMA, "disable_any_whitespace": True}, '{"ok":true}', '{"ok": true}'),
        ({"json": SCHEMA, "whitespace_pattern": r"\t"}, '{"ok":\ttrue}', '{"ok": true}'),
        (SCHEMA, '{\n  "ok": true\n}', '{"ok": true} and more'),
    ],
)
def test_each_form_and_option_acts(form, good, bad):
    assert accepts(form, good)
    assert not accepts(form, bad)


@pytest.mark.parametrize("controls", [(), ("<think>", "</think>")])
def test_reasoning_is_free_and_the_answer_after_it_is_not(controls):
    options = {"thinking": True, "tokenizer": byte_tokenizer(controls=("<|im_end|>", "<|im_start|>", *controls))}
    form = {"choice": ["yes", "no"]}
    assert accepts(form, "<think>any\n<thing></think>\n\nno", **options)
    assert accepts(form, "no", **options)
    assert accepts(form, "hm</think>yes", prompt="<think>\n", **options)
    assert not accepts(form, "yes", prompt="<think>\n", **options)
    assert not accepts(form, "<think>hm</think>maybe", **options)


def test_the_update_is_that_of_the_choices_alone(tiny_model, tmp_path):
    policy = trained_policy(tiny_model)
    form = StructuredOutputs(choice=["it is a", "it is b", "it is c"])
    sampler = TransformersSampler(policy, {END}, 4096, grammar=Grammar(form, TOKENIZER, {END}))
    answers = generate(sampler, [SampleRequest([40, 41], 20, 0.7, seed) for seed in range(12)])
    assert {TOKENIZER.decode(one.tokens[:-1]) for one in answers} == set(form.choice)
    assert all([is_forced(mask) for mask in one.allowed] == [*[True] * 6, False, True] for one in answers)
    samples = [
        Sample([40, 41, *x.tokens], list(range(2, 10)), [number - 5.0] * 8, x.logprobs, allowed=x.allowed)
        for number, x in enumerate(answers)
    ]
    letters = TOKENIZER.encode("abc")
    chances = (policy.model(torch.tensor([samples[0].tokens[:8]])).logits[0, -1, letters] / 0.7).log_softmax(-1)
    (-sum(one.weights[0] * chances[letters.index(one.tokens[8])] for one in samples) / 96).backward()
    expected = take_gradients(policy)
    forward = make_forward(policy, plan())
    assert worst_error(loss_and_gradients(forward, samples, 0.7)[1], expected) < 1e-5
    assert accumulate_gradients(forward, samples, 0.7).sampler_gap < 1e-5
    assert accumulate_gradients(forward, [replace(x, allowed=None) for x in samples], 0.7).sampler_gap > 1
    assert [bool(x) for x in token_entropies(forward, samples[:1], 0.7)[0]] == [*[False] * 6, True, False]

    teacher = trained_policy(write_model(tmp_path, seed=1, vocab_size=300))
    theirs = (teacher.model(torch.tensor([samples[0].tokens[:8]])).logits[0, -1, letters] / 0.7).log_softmax(-1)
    kl = (chances.exp() * (chances - theirs)).sum().item()
    assert reverse_kl(forward, make_forward(teacher, plan()), samples[:1], 0.7) == [pytest.approx(kl / 8, abs=1e-6)]


def test_a_run_samples_only_the_form(tiny_model, tmp_path):
    metrics, episodes = attempt(tmp_path, tiny_model, structured_outputs={"regex": "x=[def]"}, entropy_quantile=0.5)
    assert episodes and all(re.fullmatch("x=[def]", episode["messages"][-1]["content"]) for episode in episodes)
    assert all(step["sampler_gap"] < 1e-4 and step["grad_norm"] > 0 for step in metrics)
