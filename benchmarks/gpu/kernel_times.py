"""Each operator is timed beside its roofline, FlashInfer's candidates and its other peers."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.gpu.calls import Call, Reference
from benchmarks.gpu.candidates import fastest, time_candidate, why_not
from benchmarks.gpu.costs import call_cost
from benchmarks.gpu.peers import PEERS, Unavailable
from benchmarks.gpu.results import Results, Row, raise_if_gpu_is_lost, summary
from benchmarks.gpu.roofline import judged_text, shares_of
from benchmarks.gpu.session import Session
from benchmarks.gpu.workload import FULL, MINIATURE, rank_settings
from kimi_launch.kernels.registry.support import FLASHINFER_KERNELS
from kimi_launch.kernels.registry.tuning import trying

TARGET_OPERATORS, TARGET_BATCH, TARGET_BANDWIDTH = ("kda_decode", "mla_decode", "experts"), 64, 0.7


def time_kernels(session: Session) -> None:
    seen: Counter[str] = Counter()
    with trying(session.saved_tuning()):
        for deployment, step, call in session.calls():
            seen[name := f"{deployment} {step} {call.operator}"] += 1
            numbered = name if seen[name] == 1 else f"{name} ({seen[name]})"
            session.results.measure("kernels", numbered, partial(_measure, session, deployment, call), _text)


@torch.inference_mode()
def _measure(session: Session, deployment: str, call: Call) -> Row:
    with trying({}) as configs:
        cost = call_cost(call, Reference(call).check(session.kernels))
    return {
        **session.roofline.judge(cost, session.stopwatch.device_seconds(call.on(session.kernels))),
        "peers": dict(_candidates(session, deployment, call)) | dict(_peers(session, call)),
        "shapes": call.shapes,
        "configs": {key.kernel: config for key, config in configs.items()},
    }


def _candidates(session: Session, deployment: str, call: Call) -> Iterator[tuple[str, Row]]:
    """A launch could serve with these, so one that raises or differs from torch fails the run."""
    settings = rank_settings(deployment, MINIATURE if session.rehearsing else FULL, session.device, drafting=True)
    for kernel in FLASHINFER_KERNELS[call.operator].values():
        try:
            reason = why_not(kernel, call.operator, settings)
            row: Row = {"skipped": reason} if reason else time_candidate(kernel, call, session.stopwatch)
        except Exception as error:
            raise_if_gpu_is_lost()
            row = {"skipped": f"it failed with {summary(error)}", "failed": True}
        yield f"flashinfer {kernel.name}", row


def _peers(session: Session, call: Call) -> Iterator[tuple[str, Row]]:
    for name, prepare in PEERS.get(call.operator, {}).items():
        try:
            yield name, {"seconds": session.stopwatch.device_seconds(prepare(call))}
        except Unavailable as reason:
            yield name, {"skipped": str(reason)}
        except Exception as error:
            raise_if_gpu_is_lost()
            yield name, {"skipped": f"it raised {summary(error)}"}


def _text(row: Row) -> str:
    peers = (f"; {name} {peer['seconds'] * 1e6:.1f} us" for name, peer in row["peers"].items() if "seconds" in peer)
    return judged_text(row) + "".join(peers)


def target_lines(results: Results) -> list[str]:
    rehearsal = results.document["times_are_meaningless"]
    scale = MINIATURE if rehearsal else FULL
    batch = scale.batches[0] if rehearsal else TARGET_BATCH
    endings = tuple(f" decode {batch} {operator}" for operator in TARGET_OPERATORS)
    lines = [f"  {name:<32} {_verdict(row)}" for name, row in results.rows("kernels").items() if name.endswith(endings)]
    aim = f"at least {TARGET_BANDWIDTH:.0%} of memory bandwidth at batch {TARGET_BATCH}, and no slower than a peer"
    return [f"Target: {aim} ({scale.context:,} tokens of context)", *(lines or ["  not measured yet"])]


def _verdict(row: Row) -> str:
    if "error" in row:
        return "missed, since it failed"
    chosen, seconds = fastest(row)
    share = shares_of(row)["bandwidth"] * row["seconds"] / seconds
    whose = "" if chosen == "triton" else f" with {chosen}"
    parts = [f"{share:.0%}{whose}: {'met' if share >= TARGET_BANDWIDTH else 'missed'}"]
    for name, peer in row["peers"].items():
        if name == chosen:
            continue
        if "seconds" in peer:
            ratio = seconds / peer["seconds"]
            parts.append(f"{ratio:.2f} times the time of {name}: {'met' if ratio <= 1 else 'missed'}")
        else:
            parts.append(f"not compared with {name} ({peer['skipped']})")
    if not row["peers"]:
        parts.append("not compared: this benchmark has no peer for it")
    return "; ".join(parts)
