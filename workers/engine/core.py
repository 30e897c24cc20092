"""The loop of a replica's first rank."""

import gc

from kimi_launch.workers.engine.sync import StepSync
from kimi_launch.workers.messages import EngineChannel, EngineCoreInput, EngineCoreOutputs, RequestOutput
from kimi_launch.workers.runner.model_runner import ModelRunner, PendingStep
from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.step import SchedulerOutput

_OBJECTS_A_REQUEST = 32  # that a step makes and drops again, with room to spare


def keep_collector_out_of_steps(max_batch_size: int) -> None:
    """A large step's short-lived objects would start collections, and a full one walks every token of every request."""
    youngest, *older = gc.get_threshold()
    gc.set_threshold(youngest and max(youngest, _OBJECTS_A_REQUEST * max_batch_size), *older)


class EngineCore:
    def __init__(self, scheduler: Scheduler, runner: ModelRunner, step_sync: StepSync) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.step_sync = step_sync
        self._ahead: PendingStep | None = None

    def step(self) -> list[RequestOutput]:
        """Where it can, this starts the next step before it waits for this one, so that the device is never idle."""
        step = self._ahead or self._start(self.scheduler.schedule())
        following = self.scheduler.schedule_ahead(step.plan)
        self._ahead = self._start(following) if following else None
        return self.scheduler.update_from_output(step.plan, self.runner.finish(step))

    def serve(self, channel: EngineChannel) -> None:
        """Take steps while there are requests and sleep while there are none, until told to stop."""
        keep_collector_out_of_steps(self.scheduler.settings.max_batch_size)
        reported = self.scheduler.stats
        while not self.step_sync.stopped:
            commands = channel.receive(wait=self.step_sync.may_sleep)
            for command in commands:
                self._obey(command)
            steps, outputs = self.runner.steps, self.step()
            load, events = self.scheduler.stats, self.scheduler.take_events()
            # A step that only waited for a transfer shows no progress, so it is not reported as if it did.
            progressed = load.running and self.runner.steps > steps
            if outputs or events or progressed or load != reported or any(command.aborted_ids for command in commands):
                channel.send(EngineCoreOutputs(outputs, load, events))
                reported = load

    def _start(self, plan: SchedulerOutput) -> PendingStep:
        return self.runner.start(self.step_sync.sync(plan, has_requests=self.scheduler.has_requests))

    def _obey(self, command: EngineCoreInput) -> None:
        self.step_sync.note_input(command)
        for request in command.new_requests:
            self.scheduler.add_request(request)
        for request_id in command.aborted_ids:
            self.scheduler.abort_request(request_id)
