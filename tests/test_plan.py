import pytest
from hypothesis import given
from hypothesis import strategies as st

from flash.core.errors import InputError
from flash.core.spec import TrainSpec
from flash.engine.packs import make_packs
from flash.plan.fit import GIB, Demand, Shape, plan_for_cpu, plan_for_gpu
from flash.plan.schedule import count_steps, is_save_step, learning_rate, rows_of_step
from tests.tasks import make_spec
from tests.trees import group

QWEN3_4B = Shape(36, 2560, 4096, 1024, 9728, 151_936, weight_bytes=8_044_936_192)


@given(st.integers(1, 50), st.integers(1, 12))
def test_each_epoch_holds_every_row_once(rows, batch):
    spec = make_spec(dataset="d", train={"batch_size": batch, "epochs": 2})
    order = [row for step in range(count_steps(spec, rows)) for row in rows_of_step(spec, rows, step + 1)]
    assert sorted(order[:rows]) == sorted(order[rows:]) == list(range(rows))
    assert rows < 10 or order[:rows] != order[rows:]


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8536, 0.5, 0.1464])],
)
def test_learning_rate_schedules(schedule, expected):
    train = TrainSpec(learning_rate=1.0, lr_schedule=schedule, warmup_steps=2)
    assert [learning_rate(train, step, 6) for step in range(1, 7)] == pytest.approx([0.5, 1, *expected], abs=1e-4)


def test_save_at_steps_replaces_save_every():
    for train, expected in ((TrainSpec(save_every=4), [4, 8]), (TrainSpec(save_every=4, save_at_steps=[3]), [3])):
        assert [step for step in range(1, 10) if is_save_step(train, step)] == expected


def test_the_plan_gives_up_pack_length_then_activations_then_says_what_is_missing():
    demand = Demand(steps=500, tokens_per_step=60_000, longest=2048, sampled_tokens=70_000)
    roomy, tight, tighter = (plan_for_gpu(QWEN3_4B, demand, free * GIB) for free in (70, 35, 15))
    assert (roomy.pack_tokens, roomy.recompute, roomy.cache_tokens >= 70_000) == (8192, False, True)
    assert 2048 <= tight.pack_tokens < 8192
    assert (tight.recompute, tighter.recompute) == (False, True)
    with pytest.raises(InputError, match="GiB more than the card has free"):
        plan_for_gpu(QWEN3_4B, demand, 8 * GIB)


def test_a_pack_has_room_to_share_a_long_prompt():
    plan = plan_for_cpu(QWEN3_4B, Demand(1, 2000, longest=1116, sampled_tokens=2000), 64 * GIB)
    assert len(make_packs(group(1100, 8, 16), plan.pack_tokens)) == 1


def test_only_a_run_that_repays_it_is_compiled():
    short, long = (Demand(steps, 40_000, 2048, 0) for steps in (5, 500))
    assert [plan_for_gpu(QWEN3_4B, demand, 70 * GIB).compile for demand in (short, long)] == [False, True]
    assert plan_for_gpu(QWEN3_4B, short, 70 * GIB, compile=True).compile
