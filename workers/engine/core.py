"""The busy loop of a replica's first rank takes inputs, schedules, runs, commits and reports."""

import gc
import threading
from collections import deque
from dataclasses import replace
from typing import Generic, Protocol, TypeVar

from kimi_launch.workers.engine.sync import StepSync
from kimi_launch.workers.messages import EngineChannel, EngineCoreInput, EngineCoreOutputs, RequestOutput
from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.step import ModelRunnerOutput, SchedulerOutput

_OBJECTS_PER_REQUEST = 32  # that a step makes and drops again, with room to spare


def keep_collector_out_of_steps(max_batch_size: int) -> None:
    """Raises the garbage collector's threshold above what one step allocates.

    A large step's short-lived objects would start collections, and a full one walks every token of every request.
    """
    youngest, *older = gc.get_threshold()
    if youngest:  # 0 means that collection is off.
        gc.set_threshold(max(youngest, _OBJECTS_PER_REQUEST * max_batch_size), *older)


class Started(Protocol):
    """This is a step that a runner has started."""

    plan: SchedulerOutput
    transfers: dict[int, bool]  # those that had ended by then, with whether they succeeded


Step = TypeVar("Step", bound=Started)


class Runner(Protocol[Step]):
    """A runner executes steps. It is a rank's `ModelRunner`, or the simulator's stand-in for one."""

    @property
    def steps(self) -> int:
        """Counts the steps in which the model ran."""

    def start(self, plan: SchedulerOutput) -> Step:
        """Queues the step on the device. If the plan is `masked`, it stops short of sampling."""

    def sample(self, step: Step, masks: dict[int, bytes]) -> None:
        """Queues the rest of a masked step, given the grammars' bitmasks by row."""

    def wait_until_nearly_done(self, step: Step) -> None:
        """Returns when the device has only about enough left of the step to hide the planning of the next."""

    def is_done(self, step: Step) -> bool: ...

    def finish(self, step: Step) -> ModelRunnerOutput:
        """Waits for the step, and returns its results."""


class _BooksLock:
    """This lock is held while the cache's books change. It stays held if a change fails part-way."""

    def __init__(self) -> None:
        self.lock = threading.Lock()

    def __enter__(self) -> None:
        self.lock.acquire()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.lock.release()


class EngineCore(Generic[Step]):
    """The engine core joins a replica's scheduler to its first rank's model runner, and keeps the others in step."""

    def __init__(self, scheduler: Scheduler, runner: Runner[Step], step_sync: StepSync) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.step_sync = step_sync
        self._in_flight: deque[Step] = deque()  # started and not yet committed, oldest first
        self._books = _BooksLock()

    def step(self) -> list[RequestOutput]:
        """Starts a step and commits the one before it, so that the device works while the host does.

        A step that cannot be overlapped is committed before the next is planned.
        """
        if self._must_commit():
            return self._commit()
        step, overlapped = self._start(), len(self._in_flight) > 1
        outputs = self._commit() if overlapped else []
        if step.plan.masked:  # The masks depend on the tokens that were just committed. The model runs meanwhile.
            self._sample_with_masks(step)
        if not step.plan.runs_model or (not overlapped and self._must_commit()):
            outputs += self._commit()
        return outputs

    def serve(self, channel: EngineChannel) -> None:
        """Takes steps while there are requests and sleeps while there are none, until told to stop."""
        keep_collector_out_of_steps(self.scheduler.settings.max_batch_size)
        reported = self.scheduler.stats
        while events := self.scheduler.take_events():  # These tell of a host tier that it has taken over.
            channel.send(EngineCoreOutputs([], reported, events))
        while not self.step_sync.stopped:
            self._wait_to_plan()
            inputs = channel.receive(wait=self.step_sync.may_sleep)
            if any(each.concerns_requests for each in inputs):  # This goes first, as a request may be what kills it.
                reported = replace(reported, blocked=False)
                channel.send(EngineCoreOutputs([], reported, num_inputs=self.step_sync.num_inputs + len(inputs)))
            for engine_input in inputs:
                self._handle_input(engine_input)
                if engine_input.reset_prefix_cache:
                    reported = self.scheduler.stats
                    channel.send(EngineCoreOutputs([], reported, prefix_cache_reset=True))
            steps_before = self.runner.steps
            outputs = self.step()
            stats, events = self.scheduler.stats, self.scheduler.take_events()
            offers, ended_imports = self.scheduler.kv_connector.take_news()
            # A step that only waited for a transfer shows no progress, so it is not reported as if it did.
            progressed = stats.running and self.runner.steps > steps_before
            if outputs or events or offers or ended_imports or progressed or stats != reported:
                channel.send(EngineCoreOutputs(outputs, stats, events, kv_offers=offers, ended_imports=ended_imports))
                reported = stats

    def freeze(self, timeout_s: float) -> bool:
        """Keeps the scheduler from ever changing again, and returns whether its books are whole. Any thread may call.

        The loop itself may be blocked in a collective with a rank that has died.
        """
        return self._books.lock.acquire(timeout=timeout_s)

    def _wait_to_plan(self) -> None:
        """The later a step is planned, the more arrivals it can take."""
        if self._in_flight and not self._must_commit():
            self.runner.wait_until_nearly_done(self._in_flight[-1])

    def _must_commit(self) -> bool:
        """A step that is done, as a CPU's is at once, has nothing left to overlap, and the next gains by its tokens."""
        if not self._in_flight:
            return False
        return not self.scheduler.can_schedule_ahead or self.runner.is_done(self._in_flight[0])

    def _start(self) -> Step:
        with self._books:
            plan = self.scheduler.schedule()
        step = self.runner.start(self.step_sync.sync(plan, self.scheduler))
        self._in_flight.append(step)
        if step.transfers:
            with self._books:
                self.scheduler.finish_transfers(step.transfers)
        elif not (step.plan.runs_model or step.plan.ahead):
            self.scheduler.waiting.wait_briefly_for_grammar()
        return step

    def _sample_with_masks(self, step: Step) -> None:
        self.runner.sample(step, self.step_sync.share_masks(self.scheduler.grammar_masks(step.plan)))

    def _commit(self) -> list[RequestOutput]:
        step = self._in_flight.popleft()
        sampled = self.runner.finish(step)
        with self._books:
            return self.scheduler.update_from_output(step.plan, sampled)

    def _handle_input(self, engine_input: EngineCoreInput) -> None:
        self.step_sync.note_input(engine_input)
        with self._books:
            for request in engine_input.new_requests:
                self.scheduler.add_request(request)
            for offer in engine_input.kv_offers:
                self.scheduler.kv_connector.note_offer(offer)
            for request_id in engine_input.aborted_ids:
                self.scheduler.abort_request(request_id)
            if engine_input.reset_prefix_cache:
                self.scheduler.reset_prefix_cache()
            if engine_input.offload_cache:
                self.scheduler.kv_cache_manager.offload_all()
