"""Backoff, and the `Retry-After` header."""

import time
from email.utils import formatdate

import httpx
import pytest

from flash.common.retries import Backoff, retry_after


def test_waits_double_up_to_the_longest():
    waits = [Backoff(first=1, longest=5).seconds(failures) for failures in range(1, 6)]
    assert waits == [1, 2, 4, 5, 5]


def test_jitter_stays_in_its_range_however_long_the_outage():
    waits = {Backoff(first=0.1, longest=4, jitter=(0.75, 1.25)).seconds(10**6) for _ in range(50)}
    assert len(waits) > 1 and all(3 <= wait <= 5 for wait in waits)


@pytest.mark.parametrize(
    ("value", "seconds"), [("7", 7), ("0.5", 0.5), ("-3", 0), ("nan", 0), ("inf", 10**9), ("", 1), ("soon", 1)]
)
def test_retry_after_as_seconds(value, seconds):
    assert retry_after(httpx.Headers({"retry-after": value}), default=1) == seconds


def test_retry_after_as_a_date():
    assert 50 < retry_after({"Retry-After": formatdate(time.time() + 60, usegmt=True)}) <= 60
