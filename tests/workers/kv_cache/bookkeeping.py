"""Steps of a scheduler whose ranks answer at once: every sample is token 0, and a transfer ends within its step."""

from kimi_launch.workers.messages import Request
from kimi_launch.workers.step import ModelRunnerOutput


def step(scheduler, has_ended=lambda transfer_id: True):
    plan = scheduler.schedule()
    scheduler.finish_transfers(dict.fromkeys(filter(has_ended, plan.cache.awaited), True))
    return plan, scheduler.update_from_output(plan, ModelRunnerOutput([0] * len(plan.sampled_rows()[0])))


def ask_together(scheduler, prompts, max_tokens=1):
    """Returns each prompt's hit."""
    hits = [0] * len(prompts)
    for index, prompt in enumerate(prompts):
        scheduler.add_request(Request(id=index, prompt=prompt, max_tokens=max_tokens))
    while scheduler.has_requests:
        for output in step(scheduler)[1]:
            hits[output.request_id] += output.cached_tokens
    return hits


def ask(scheduler, prompt, max_tokens=1):
    return ask_together(scheduler, [prompt], max_tokens)[0]
