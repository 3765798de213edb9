"""A resumed run must get the rows, cases and tokens that it had, so these digests change only with a migration."""

import hashlib
import random

import pytest

from flash.data.prepare import prepare
from flash.train.checkpoints.resume_checks import row_digests
from tests.support.harness.command import write_rows
from tests.support.harness.tasks import load_task, make_spec
from tests.support.models.templates import chat, renderer_for

WORDS = [first + second for first in ("ba", "ko", "mi", "su", "té", "ny") for second in ("lo", "ran", "vik", "7", "pu")]


def request_log():
    """One row a request, with stock greetings, near-duplicates and empty answers."""
    chance = random.Random(0)
    rows = []
    for _ in range(150):
        texts = ["Hi", "Hello!"] if chance.random() < 0.3 else []
        texts += [" ".join(chance.choices(WORDS, k=chance.randint(3, 12))) for _ in range(chance.choice([2, 2, 4, 12]))]
        rows += [{"messages": chat(*texts[:end])} for end in range(2, len(texts) + 1, 2)]
        if chance.random() < 0.2:
            rows.append({"messages": chat(texts[0] + " thx", chance.choice([texts[1], ""]))})
    chance.shuffle(rows)
    return rows


@pytest.mark.parametrize(
    ("template", "algorithm", "train", "by_input", "expected"),
    [
        ("qwen3", "sft", {"eval_every": 5}, False, "88931cb79bf0"),
        ("gemma", "sft", {"max_context_tokens": 400}, True, "efd17658fe1f"),
        ("llama3", "opd", {"max_examples": 99, "teacher_model": "t"}, False, "f99e1cec65b7"),
    ],
)
def test_a_log_gives_the_known_rows_cases_and_warnings(tmp_path, template, algorithm, train, by_input, expected):
    spec = make_spec(algorithm, train=train, dataset=write_rows(tmp_path / "log.jsonl", request_log()))
    data = prepare(spec, load_task(spec, tmp_path), renderer_for(template), set(), by_input)
    tokens = [
        (row.example.number, row.prompt, [(sample.tokens, sample.trained) for sample in row.samples])
        for row in [*data.rows, *data.cases, *data.choosing]
    ]
    everything = tokens, row_digests(data), data.clusters, data.warnings, data.dropped, data.set_aside, data.not_sampled
    assert hashlib.sha256(repr(everything).encode()).hexdigest()[:12] == expected
