"""The loop of a replica's first rank."""

import gc

from kimi_launch.workers.engine.sync import Lockstep
from kimi_launch.workers.messages import Command, Mailbox, Output, Report
from kimi_launch.workers.runner.model_runner import Runner, Step
from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.step import StepPlan

_OBJECTS_A_REQUEST = 32  # that a step makes and drops again, with room to spare


def keep_collector_out_of_steps(max_batch_size: int) -> None:
    """A large step's short-lived objects would start collections, and a full one walks every token of every request."""
    youngest, *older = gc.get_threshold()
    gc.set_threshold(youngest and max(youngest, _OBJECTS_A_REQUEST * max_batch_size), *older)


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner, lockstep: Lockstep) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.lockstep = lockstep
        self._ahead: Step | None = None

    def step(self) -> list[Output]:
        """Where it can, this starts the next step before it waits for this one, so that the device is never idle."""
        step = self._ahead or self._start(self.scheduler.schedule())
        following = self.scheduler.schedule_ahead(step.plan)
        self._ahead = self._start(following) if following else None
        return self.scheduler.commit(step.plan, self.runner.finish(step))

    def serve(self, mailbox: Mailbox) -> None:
        """Take steps while there are requests and sleep while there are none, until told to stop."""
        keep_collector_out_of_steps(self.scheduler.settings.max_batch_size)
        reported = self.scheduler.load
        while not self.lockstep.stopped:
            commands = mailbox.receive(wait=self.lockstep.may_sleep)
            for command in commands:
                self._obey(command)
            steps, outputs = self.runner.steps, self.step()
            load, events = self.scheduler.load, self.scheduler.cache.tiers.tree.take_events()
            # A step that only waited for a transfer shows no progress, so it is not reported as if it did.
            progressed = load.running and self.runner.steps > steps
            if outputs or events or progressed or load != reported or any(command.cancel for command in commands):
                mailbox.send(Report(outputs, load, events))
                reported = load

    def _start(self, plan: StepPlan) -> Step:
        return self.runner.start(self.lockstep.share(plan, has_requests=self.scheduler.has_requests))

    def _obey(self, command: Command) -> None:
        self.lockstep.note(command)
        for request in command.submit:
            self.scheduler.submit(request)
        for request_id in command.cancel:
            self.scheduler.cancel(request_id)
