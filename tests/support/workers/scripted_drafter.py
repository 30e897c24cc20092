"""A draft model that knows the answers, so that every accepted count occurs while steps overlap."""

from collections import Counter

import torch


def slot_owners(runner):
    """Returns a dict that is kept up with each slot's request, which is known by its seed."""
    owners, start = {}, runner.start

    def noting(plan):
        owners.update({each.slot: each.sampling.seed for each in plan.new_requests})
        return start(plan)

    runner.start = noting
    return owners


def draft_from(texts, runner):
    """Replaces the drafts with the text of that seed, wrong from a place that moves on by one each time."""
    owners, turns, draft = slot_owners(runner), Counter(), runner.proposer._draft
    count = runner.settings.max_draft_len

    def scripted(longest, noisy, inputs):
        values, (_, positions, slots, *_) = draft(longest, noisy, inputs), inputs
        for row, (slot, position) in enumerate(zip(slots.tolist(), positions[:, 0].tolist(), strict=True)):
            if (seed := owners.get(slot)) in texts:
                right, following = turns[seed] % (count + 1), [*texts[seed][position + 1 :], *[0] * count][:count]
                values[row, 0] = torch.tensor([each if at < right else not each for at, each in enumerate(following)])
                values[row, 1] = 1.0
                turns[seed] += 1
        return values

    runner.proposer._draft = scripted
