"""With pipeline stages, the leader keeps a step in flight for each stage, and the later stages report back to it.

Every stage runs every plan, in the same order. Only the last stage knows what a step has sampled, so a stream runs
again only once its step has been committed, and the streams take turns in as many groups as there are stages.
"""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, NamedTuple

from kimi_launch.workers.engine.core import EngineCore, Runner, Step
from kimi_launch.workers.engine.sync import Stages
from kimi_launch.workers.messages import EngineChannel, RequestOutput
from kimi_launch.workers.step import ModelRunnerOutput, SchedulerOutput


class StageReport(NamedTuple):
    """A later stage sends the leader one of these for each plan, when its devices have finished the step."""

    output: ModelRunnerOutput  # Only the last stage's has tokens.
    transfers: dict[int, bool]  # those that have ended in this stage, with whether they succeeded


class StageReporter(Generic[Step]):
    """This runs on a replica's first rank in a later stage. It waits in a thread, so that the next step can start."""

    def __init__(
        self, stages: Stages, read: Callable[[Step], ModelRunnerOutput], select_device: Callable[[], None]
    ) -> None:
        self._stages, self._read = stages, read
        self._thread = ThreadPoolExecutor(1, "reports", select_device)

    def __call__(self, step: Step) -> None:
        self._thread.submit(self._report, step)

    def close(self) -> None:
        self._thread.shutdown()

    def _report(self, step: Step) -> None:
        try:
            report: StageReport | str = StageReport(self._read(step), step.transfers)
        except Exception as error:  # A device's fault shows here first, and the leader must not wait for ever.
            report = f"stage {self._stages.rank} could not finish a step: {error!r}"
        self._stages.send_report(report)


@dataclass(slots=True)
class PipelinedStep(Generic[Step]):
    """This is a step that the first stage has started."""

    plan: SchedulerOutput
    transfers: dict[int, bool]  # those that had ended in all stages by then
    local: Step
    reports: Future[list[StageReport]] | None  # None if the plan had nothing for the ranks to do


class PipelineRunner(Generic[Step]):
    """This is the leader's `Runner` for the whole pipeline: it runs the first stage, and hears from the others."""

    def __init__(self, local: Runner[Step], stages: Stages) -> None:
        self._local, self._stages = local, stages
        self._thread = ThreadPoolExecutor(1, "reports")
        self._verdicts: defaultdict[int, list[bool]] = defaultdict(list)  # by transfer, from the stages so far
        self._next_to_report = 1
        self._is_waiting = False

    @property
    def steps(self) -> int:
        return self._local.steps

    @property
    def awaited_stage(self) -> int | None:
        """Returns the stage for whose report the leader is waiting, if it is. Any thread may ask."""
        return self._next_to_report if self._is_waiting else None

    def start(self, plan: SchedulerOutput) -> PipelinedStep[Step]:
        reports = self._thread.submit(self._receive_reports) if plan.reaches_ranks else None
        local = self._local.start(plan)
        self._note_transfers(local.transfers)
        ended = [each for each, verdicts in self._verdicts.items() if len(verdicts) == self._stages.size]
        return PipelinedStep(plan, {each: all(self._verdicts.pop(each)) for each in ended}, local, reports)

    def sample(self, step: PipelinedStep[Step], masks: dict[int, bytes]) -> None:
        self._local.sample(step.local, masks)

    def wait_until_nearly_done(self, step: PipelinedStep[Step]) -> None:
        self._local.wait_until_nearly_done(step.local)

    def is_done(self, step: PipelinedStep[Step]) -> bool:
        return step.reports is None or step.reports.done()

    def finish(self, step: PipelinedStep[Step]) -> ModelRunnerOutput:
        """Returns the last stage's results, with the time that the step took in all stages."""
        first = self._local.finish(step.local)
        if step.reports is None:
            return first
        self._is_waiting = True
        reports, self._is_waiting = step.reports.result(), False
        for report in reports:
            self._note_transfers(report.transfers)
        output = reports[-1].output
        output.target_s = first.target_s + sum(report.output.target_s for report in reports)
        return output

    def _note_transfers(self, succeeded_by_id: dict[int, bool]) -> None:
        for transfer_id, succeeded in succeeded_by_id.items():
            self._verdicts[transfer_id].append(succeeded)

    def _receive_reports(self) -> list[StageReport]:
        reports = []
        for stage in range(1, self._stages.size):
            self._next_to_report = stage
            if isinstance(report := self._stages.receive_report(stage), str):
                raise RuntimeError(report)
            reports.append(report)
        return reports


class PipelinedEngineCore(EngineCore[Step]):
    """This engine core starts steps until the pipeline is full, and only then waits for the oldest."""

    def step(self) -> list[RequestOutput]:
        if self._must_commit():
            return self._commit()
        step = self._start()
        if step.plan.masked:  # No token of its requests is in flight, so their masks are known already.
            self._sample_with_masks(step)
        outputs: list[RequestOutput] = []
        ran_model = step.plan.runs_model
        while self._in_flight and not ran_model:  # Nothing can run until a step's requests come back.
            ran_model = self._in_flight[0].plan.runs_model
            outputs += self._commit()
        return outputs

    def serve(self, channel: EngineChannel) -> None:
        super().serve(channel)
        while self._in_flight:  # The later stages end only when their reports have been taken.
            self._commit()

    def _must_commit(self) -> bool:
        """A step beyond one for each stage hides the host's time between a prompt's chunks.

        But streams would spread over it too, and each would then wait a stage's time longer for every token.
        """
        if not self._in_flight:
            return False
        settings = self.scheduler.settings
        depth = settings.parallel_config.pp_size if self.scheduler.has_streams else settings.max_steps_in_flight
        return sum(step.plan.runs_model for step in self._in_flight) >= depth or self.runner.is_done(self._in_flight[0])
