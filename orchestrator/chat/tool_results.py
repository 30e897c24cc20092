"""This module pairs a conversation's tool results with the calls that they answer.

Agents edit and compact their histories, and other servers leave ids empty, so no such damage may stop a conversation.
"""

from collections import deque
from collections.abc import Sequence
from itertools import groupby

from kimi_launch.orchestrator.chat.conversation import Message


def pair_results(messages: Sequence[Message]) -> dict[int, int]:
    """Maps the index of each tool message to the number of its call, where calls count from 0 through all messages.

    A result answers the call with its id, in the latest message that has one. Failing that, it answers the first open
    call of the latest message with calls. A result that answers nothing is left out.
    """
    pairs: dict[int, int] = {}
    by_id: dict[str | None, deque[int]] = {}
    latest: deque[int] = deque()
    answered: set[int] = set()
    calls = 0
    for are_results, run in groupby(enumerate(messages), lambda numbered: numbered[1].role == "tool"):
        unknown = []
        for index, message in run:
            if message.tool_calls:
                latest = deque(range(calls, calls + len(message.tool_calls)))
                by_id |= {call.id: deque() for call in message.tool_calls}
                for number, call in enumerate(message.tool_calls, calls):
                    by_id[call.id].append(number)
                calls += len(message.tool_calls)
            elif are_results and message.tool_call_id and (numbers := by_id.get(message.tool_call_id)):
                pairs[index] = numbers.popleft() if len(numbers) > 1 else numbers[0]
                answered.add(pairs[index])
            elif are_results:
                unknown.append(index)
        for index in unknown:
            while latest and latest[0] in answered:
                latest.popleft()
            if latest:
                pairs[index] = latest.popleft()
    return pairs
