"""The busy loop of a replica's first rank: take inputs, schedule, run, commit and report."""

import gc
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


Step = TypeVar("Step", bound=Started)


class Runner(Protocol[Step]):
    """A runner executes steps. It is a rank's `ModelRunner`, or the simulator's stand-in for one."""

    steps: int  # in which the model ran

    def start(self, plan: SchedulerOutput) -> Step: ...

    def finish(self, step: Step) -> ModelRunnerOutput: ...


class EngineCore(Generic[Step]):
    """The engine core joins a replica's scheduler to its first rank's model runner, and keeps the others in step."""

    def __init__(self, scheduler: Scheduler, runner: Runner[Step], step_sync: StepSync) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.step_sync = step_sync
        self._ahead: Step | None = None  # started before the last step was committed

    def step(self) -> list[RequestOutput]:
        """Runs and commits a step. Where it can, it starts the next one first, so that the device is never idle."""
        step = self._ahead or self._start(self.scheduler.schedule())
        following = self.scheduler.schedule_ahead(step.plan)
        self._ahead = self._start(following) if following else None
        return self.scheduler.update_from_output(step.plan, self.runner.finish(step))

    def serve(self, channel: EngineChannel) -> None:
        """Takes steps while there are requests and sleeps while there are none, until told to stop."""
        keep_collector_out_of_steps(self.scheduler.settings.max_batch_size)
        reported = self.scheduler.stats
        while not self.step_sync.stopped:
            inputs = channel.receive(wait=self.step_sync.may_sleep)
            for engine_input in inputs:
                self._handle_input(engine_input)
                if engine_input.reset_prefix_cache:
                    self.scheduler.reset_prefix_cache()
                    reported = self.scheduler.stats
                    channel.send(EngineCoreOutputs([], reported, prefix_cache_reset=True))
            steps_before = self.runner.steps
            outputs = self.step()
            stats, events = self.scheduler.stats, self.scheduler.take_events()
            # A step that only waited for a transfer shows no progress, so it is not reported as if it did.
            progressed = stats.running and self.runner.steps > steps_before
            if outputs or events or progressed or stats != reported or any(each.aborted_ids for each in inputs):
                channel.send(EngineCoreOutputs(outputs, stats, events))
                reported = stats

    def _start(self, plan: SchedulerOutput) -> Step:
        return self.runner.start(self.step_sync.sync(plan, has_requests=self.scheduler.has_requests))

    def _handle_input(self, engine_input: EngineCoreInput) -> None:
        self.step_sync.note_input(engine_input)
        for request in engine_input.new_requests:
            self.scheduler.add_request(request)
        for request_id in engine_input.aborted_ids:
            self.scheduler.abort_request(request_id)
