"""What an export offers and when, and what an import loads."""

from kimi_launch.workers.messages import KVOffer, KVSource, KVTransferParams, Request
from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.step import ModelRunnerOutput
from tests.support.workers.engines import settings_for

PROMPT = list(range(25))  # six whole pages, and the token that is left to the decode replica
SOURCE = KVSource(0, 0, 0)
REMOTE_PAGES, REMOTE_SLOT = list(range(100, 106)), 7


def scheduler_with(params, cached=()):
    scheduler = Scheduler(settings_for(tokens_per_block=4, max_num_tokens=8, max_seq_len=64), PoolSizes(32, 4))
    if cached:
        scheduler.add_request(Request(id=0, prompt=cached, max_tokens=1))
        while scheduler.has_requests:
            step(scheduler)
    scheduler.add_request(Request(id=1, prompt=PROMPT, max_tokens=1, kv_transfer_params=params))
    return scheduler


def step(scheduler, verdict=True):
    """With no verdict, the transfers go on."""
    plan = scheduler.schedule()
    if verdict is not None:
        scheduler.finish_transfers(dict.fromkeys(plan.cache.awaited, verdict))
    scheduler.update_from_output(plan, ModelRunnerOutput([0] * len(plan.sampled_rows()[0])))
    return plan


def test_pages_are_offered_while_the_prefill_goes_on_and_held_until_the_export_is_aborted():
    scheduler, steps = scheduler_with(KVTransferParams(24)), []
    for _ in range(5):
        plan, (offers, _) = step(scheduler), scheduler.kv_connector.take_news()
        steps.append((plan.tokens, [(len(offer.pages), offer.slot is not None) for offer in offers]))
    assert steps == [(8, []), (8, [(2, False)]), (8, [(2, False)]), (0, [(2, True)]), (0, [])]
    assert (scheduler.stats.blocked, scheduler.stats.used_pages) == (True, 7)
    scheduler.abort_request(1)
    assert scheduler.stats.used_pages == 0


def test_an_offer_waits_until_the_ranks_have_written_its_pages():
    scheduler = scheduler_with(KVTransferParams(24))
    for _ in range(5):
        step(scheduler, verdict=None)
    assert scheduler.kv_connector.take_news() == ([], {})
    step(scheduler)
    assert [len(offer.pages) for offer in scheduler.kv_connector.take_news()[0]] == [2]


def test_only_the_pages_that_the_cache_lacks_are_loaded():
    scheduler = scheduler_with(KVTransferParams(24, SOURCE), cached=PROMPT[:13])
    scheduler.kv_connector.note_offer(KVOffer(1, REMOTE_PAGES[:2], None, 0))
    assert not step(scheduler).cache.loads
    scheduler.kv_connector.note_offer(KVOffer(1, REMOTE_PAGES[2:], REMOTE_SLOT, 0))
    [load] = step(scheduler).cache.loads
    assert (load.remote_pages, load.remote_slot) == (REMOTE_PAGES[3:], REMOTE_SLOT)
    assert scheduler.kv_connector.take_news() == ([], {1: True})
    [prefill] = step(scheduler).prefills
    assert (prefill.prefix_len, prefill.token_ids) == (24, PROMPT[24:])


def test_nothing_is_loaded_if_the_cache_has_it_all():
    scheduler = scheduler_with(KVTransferParams(24, SOURCE), cached=PROMPT)
    scheduler.kv_connector.note_offer(KVOffer(1, REMOTE_PAGES, REMOTE_SLOT, 0))
    plan = step(scheduler)
    assert (plan.cache.loads, plan.tokens) == ([], 1)
    assert scheduler.kv_connector.take_news()[1] == {1: None}


def test_after_a_failed_load_the_prompt_is_prefilled_in_place():
    scheduler = scheduler_with(KVTransferParams(24, SOURCE))
    scheduler.kv_connector.note_offer(KVOffer(1, REMOTE_PAGES[:2], None, 0))
    step(scheduler)
    scheduler.kv_connector.note_offer(KVOffer(1, REMOTE_PAGES[2:], REMOTE_SLOT, 0))
    step(scheduler, verdict=False)
    assert scheduler.kv_connector.take_news() == ([], {1: False})
    assert [step(scheduler).prefills[0].prefix_len for _ in range(4)] == [0, 8, 16, 24]
