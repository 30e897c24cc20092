"""The tuner searches each launch configuration that the steps look up, one setting at a time."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import torch

from benchmarks.gpu.calls import Call, Reference
from benchmarks.gpu.results import Results, Row, raise_if_gpu_is_lost, summary
from benchmarks.gpu.session import Session
from kimi_launch.kernels.registry.tuning import trying
from kimi_launch.kernels.registry.tuning_file import CHOICES, Config, Tuning, TuningKey, write_tuning

MIN_GAIN = 1.03  # less may be noise


def tune(session: Session) -> None:
    for deployment, step, call in session.calls():
        # A kernel that raises has looked up its configuration by then, and its search reports the error.
        with torch.inference_mode(), trying({}) as defaults, suppress(Exception):
            call.on(session.kernels)()
        for key, default in defaults.items():
            name = f"{key.kernel} {list(key.shape)} from {key.size_class}"
            search = partial(_search, session, call, key, default, f"{deployment} {step}")
            session.results.measure("tune", name, search, _text)
            _save(session.results)


@torch.inference_mode()
def _search(session: Session, call: Call, key: TuningKey, default: Config, step: str) -> Row:
    reference, trials = Reference(call), []

    def seconds_with(config: Config) -> float:
        with trying({key: config}):
            reference.check(session.kernels)
            return session.stopwatch.device_seconds(call.on(session.kernels))

    best, best_s = default, seconds_with(default)
    default_s = best_s
    for name, value in _changes(key, default, only_one=session.rehearsing):
        session.results.seconds_left()
        config = {**best, name: value}
        try:
            seconds = seconds_with(config)
        except Exception as error:  # it does not compile, does not fit, or gives wrong answers
            raise_if_gpu_is_lost()
            trials.append({"config": config, "skipped": summary(error)})
            continue
        trials.append({"config": config, "seconds": seconds})
        if seconds * MIN_GAIN < best_s:
            best, best_s = config, seconds
    found = {"default": default, "default_seconds": default_s, "config": best, "seconds": best_s}
    return key._asdict() | found | {"step": step, "trials": trials}


def _changes(key: TuningKey, default: Config, *, only_one: bool) -> Iterator[tuple[str, int]]:
    for name, values in CHOICES[key.kernel].items():
        for value in values:
            if value != default[name]:
                yield name, value
                if only_one:
                    return


def _text(row: Row) -> str:
    return f"{row['default_seconds'] * 1e6:9.1f} us to {row['seconds'] * 1e6:9.1f} us with {row['config']}"


def _save(results: Results) -> None:
    better = [row for row in results.rows("tune").values() if "error" not in row and row["config"] != row["default"]]
    configs = {TuningKey(row["kernel"], tuple(row["shape"]), row["size_class"]): row["config"] for row in better}
    write_tuning(results.tuning_file, Tuning(results.card, configs))
