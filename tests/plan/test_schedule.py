import pytest
from hypothesis import given
from hypothesis import strategies as st

from flash.plan.schedule import count_steps, is_save_step, learning_rate, rows_of_step
from flash.spec.schema import TrainSpec
from tests.support.harness.tasks import make_spec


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
