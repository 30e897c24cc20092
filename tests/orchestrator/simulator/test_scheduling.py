"""The counts of `benchmarks/scheduling.py`, at K3's size."""

import pytest

from benchmarks import scheduling

pytestmark = pytest.mark.slow


def test_a_short_request_passes_a_million_token_prompt_at_little_cost_to_it():
    assert scheduling.steps_behind_a_long_prompt() <= 2
    assert scheduling.delay_of_a_long_prompt() <= 0.15


def test_a_stream_takes_part_in_every_step():
    assert scheduling.steps_missed_by_a_stream() == 0


def test_a_short_request_passes_a_prompt_without_room():
    assert scheduling.steps_behind_a_prompt_without_room() <= 3  # Two were queued on the device before it.


def test_32_conversations_a_replica_keep_their_prefixes():
    assert scheduling.prefilled_over_new_tokens(32) <= 1.5


def test_saturated_dep_ranks_prefill_together():
    assert scheduling.dep_prefill_balance(20, seconds=40) >= 0.7


def test_dep_ranks_stop_drafting_together():
    assert scheduling.dep_drafting_speed(0.02) >= 0.95
