"""The loop of a replica's first rank."""

from kimi_launch.workers.engine.lockstep import Lockstep
from kimi_launch.workers.engine.messages import Command, Mailbox, Output, Report
from kimi_launch.workers.engine.runner import Runner
from kimi_launch.workers.engine.scheduler import Scheduler


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner, lockstep: Lockstep) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.lockstep = lockstep

    def step(self) -> list[Output]:
        plan = self.lockstep.share(self.scheduler.schedule())
        sampled = self.runner.run(plan)
        return self.scheduler.commit(plan, sampled)

    def serve(self, mailbox: Mailbox) -> None:
        """Take steps while there are requests and sleep while there are none, until told to stop."""
        while not self.lockstep.stopped:
            commands = mailbox.receive(wait=self.lockstep.may_sleep)
            for command in commands:
                self._obey(command)
            outputs = self.step()
            load = self.scheduler.load
            if outputs or load.running or any(command.cancel for command in commands):
                mailbox.send(Report(outputs, load))

    def _obey(self, command: Command) -> None:
        self.lockstep.note(command)
        for request in command.submit:
            self.scheduler.submit(request)
        for request_id in command.cancel:
            self.scheduler.cancel(request_id)
