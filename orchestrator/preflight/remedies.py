"""This module finds the ways out of a refusal. A candidate is offered only once it has been run through the rules."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.preflight.remedy_candidates import CANDIDATES, FP8_CACHE, FP8_WEIGHTS, fresh_starts
from kimi_launch.orchestrator.preflight.report import Changes, Problem, Remedy
from kimi_launch.orchestrator.preflight.rules import find_problems

MOST_REMEDIES = 6


def with_remedies(inputs: PreflightInput, problems: Mapping[str, str]) -> tuple[tuple[Problem, ...], Changes | None]:
    """Returns the problems with their remedies, and one set of changes that clears them all on the same GPUs."""
    kinds: dict[str, list[str]] = {}  # Both sides of `disaggregation` may have a problem of one kind.
    for code in problems:
        kinds.setdefault(code.rpartition(".")[2], []).append(code)
    remedies = {kind: _shortlist(list(_for_all(inputs, codes, problems))) for kind, codes in kinds.items()}
    fix = (_fix(inputs, remedies, lossy=False) or _fix(inputs, remedies, lossy=True)) if problems else None
    for found in remedies.values():
        if fix and not any(map(_fit_for_fix, found)):
            found.insert(0, Remedy("clears every problem", fix, _is_lossy(fix)))
    return tuple(Problem(kind, _message(codes, problems), tuple(remedies[kind])) for kind, codes in kinds.items()), fix


def _message(codes: Sequence[str], problems: Mapping[str, str]) -> str:
    """Names the sides, unless both have the very same problem."""
    by_role = {code.rpartition(".")[0]: problems[code] for code in codes}
    if "" in by_role or len(set(by_role.values())) < len(by_role):
        return problems[codes[0]]
    return "\n".join(f"on the {role} side, {message}" for role, message in by_role.items())


def _for_all(inputs: PreflightInput, codes: Sequence[str], problems: Mapping[str, str]) -> Iterator[Remedy]:
    """If both sides have the problem, each remedy of one is joined to the most similar of the other's that works."""
    if len(codes) == 1:
        yield from _working(inputs, codes[0], problems)
        return
    prefill, decode = (list(_working(inputs, code, problems)) for code in codes)
    offered: list[Changes] = []
    for ours in decode:
        for theirs in sorted(prefill, key=lambda each: _idea(each) != _idea(ours)):
            changes = inputs.hoisted(theirs.set | ours.set)
            if find_problems(inputs.changed(changes)).keys() <= problems.keys() - set(codes):
                if not any(earlier.items() <= changes.items() for earlier in offered):
                    offered.append(changes)
                    text = ours.text if ours.text == theirs.text else f"prefill: {theirs.text}; decode: {ours.text}"
                    yield Remedy(text, changes, _is_lossy(changes))
                break


def _idea(remedy: Remedy) -> str:
    """Returns the last name of the remedy's first key."""
    return next(iter(remedy.set)).rpartition(".")[2]


def _working(inputs: PreflightInput, code: str, problems: Mapping[str, str]) -> Iterator[Remedy]:
    """Yields the first of each idea's candidates that clears this problem and adds no other."""
    others = problems.keys() - {code}
    offered: list[Changes] = []
    role, _, kind = code.rpartition(".")
    side = next((side for side in inputs.sides if side.role == role), inputs)
    for candidates in CANDIDATES[kind](side):
        for proposed in candidates:
            changes = side.as_written(side.without_no_ops(proposed.set))
            if changes and find_problems(inputs.changed(changes)).keys() <= others:
                if not any(earlier.items() <= changes.items() for earlier in offered):  # else it only adds to one
                    offered.append(changes)
                    yield Remedy(proposed.text, changes, _is_lossy(changes))
                break


def _is_lossy(changes: Changes) -> bool:
    lossy = (FP8_WEIGHTS | FP8_CACHE).items()
    return any(key.endswith(name) and value == on for key, value in changes.items() for name, on in lossy)


def _shortlist(remedies: list[Remedy]) -> list[Remedy]:
    """Puts the lossy remedies last, but never cuts them: they may be the only ones that need no other hardware."""
    lossy = [remedy for remedy in remedies if remedy.lossy]
    return [remedy for remedy in remedies if not remedy.lossy][: MOST_REMEDIES - len(lossy)] + lossy


def _fit_for_fix(remedy: Remedy) -> bool:
    """A fix changes neither the hardware's kind or size nor the checkpoint."""
    return not remedy.set.keys() & {"cluster.gpu", "cluster.host_memory", "load_format"}


def _fix(inputs: PreflightInput, remedies: Mapping[str, list[Remedy]], *, lossy: bool) -> Changes | None:
    """Returns one set of changes that clears every problem, or None."""

    def clears_all(changes: Changes) -> bool:
        return not find_problems(inputs.changed(changes))

    usable = [[r.set for r in found if _fit_for_fix(r) and (lossy or not r.lossy)] for found in remedies.values()]
    together = (dict(ChainMap(*picked)) for picked in product(*(found[:3] for found in usable if found)))
    # One problem's first choice may clear the others too.
    first_choices = [found[0] for found in usable if found]
    for changes in (*first_choices, *together):
        if clears_all(changes):
            return changes
    for start in fresh_starts(inputs):
        changes = inputs.without_no_ops(start | FP8_WEIGHTS if lossy else start)
        if clears_all(changes):
            for key in reversed(list(changes)):  # keep only what is needed
                fewer = {other: value for other, value in changes.items() if other != key}
                changes = fewer if clears_all(fewer) else changes
            return changes
    return None
