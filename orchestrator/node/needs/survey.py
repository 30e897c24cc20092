"""This module checks one node for what a recipe needs, and then compares the results of all nodes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from kimi_launch.orchestrator.config.node_requirements import NodeRequirements
from kimi_launch.orchestrator.node.kernel_cache.flashinfer_cache import discard_damaged
from kimi_launch.orchestrator.node.kernel_cache.opening import KernelCache, open_kernel_cache
from kimi_launch.orchestrator.node.needs import software
from kimi_launch.orchestrator.node.needs.need import Need
from kimi_launch.orchestrator.node.needs.toolchain import toolchain_needs
from kimi_launch.workers.spec import stack
from kimi_launch.workers.spec.errors import LaunchError

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class NodeSurvey:
    """A survey is what the checks found on one node."""

    node: str
    cache: KernelCache
    needs: tuple[Need, ...]
    warnings: tuple[str, ...]
    versions: dict[str, str | None]  # these must be the same on all nodes
    driver: str | None  # this may differ between nodes; None for CPU ranks


def survey_node(node: str, requirements: NodeRequirements, temporary: Path) -> NodeSurvey:
    """Call this with `cluster.env` in force. `temporary` takes the kernel cache if its own folder cannot."""
    cache = open_kernel_cache(
        requirements.cache_dir, requirements.cluster_env, temporary, loads_code=requirements.compiles
    )
    needs, warnings = [software.torch_need(on_gpu=requirements.on_gpu)], list(cache.warnings)
    if requirements.on_gpu:
        needs.append(software.driver_need())
    if requirements.on_gpu and requirements.graphs_across_nodes:
        warnings += software.nccl_warnings()
    if requirements.compiles:
        needs += [software.triton_need(), *toolchain_needs(cache.triton_folder, with_libcuda=True)]
        warnings += software.triton_warnings()
        discard_damaged(cache.flashinfer_folder)
    versions, nccl = stack.installed_stack(), stack.nccl_package()
    driver = versions.pop("driver")
    versions |= {"nccl": nccl and stack.package_version(nccl), "kimi-launch": stack.package_version("kimi-launch")}
    return NodeSurvey(
        node=node,
        cache=cache,
        needs=tuple(needs),
        warnings=tuple(warnings),
        versions=versions,
        driver=driver if requirements.on_gpu else None,
    )


def node_warnings(surveys: Sequence[NodeSurvey]) -> Iterator[str]:
    for warning, nodes in _nodes_by((each.node, text) for each in surveys for text in each.warnings).items():
        yield f"on {nodes}, {warning}"
    if spread := _spread((each.node, each.driver) for each in surveys):
        yield f"the nodes' drivers differ: {spread}"


def require_needs(surveys: Sequence[NodeSurvey]) -> None:
    """Raises one error that has every unmet need of every node."""
    unmet = _nodes_by((each.node, need) for each in surveys for need in each.needs if not need.met)
    lines = [f"{need.name}, on {nodes}: {need.found}\n    {need.remedy}" for need, nodes in unmet.items()]
    spreads = {part: _spread((each.node, each.versions.get(part)) for each in surveys) for part in surveys[0].versions}
    if differences := [f"{part} is {spread}" for part, spread in spreads.items() if spread]:
        remedy = "give every node the same environment or container image"
        lines.append("\n    ".join(["the nodes' stacks differ:", *differences, remedy]))
    if lines:
        raise LaunchError("\n  ".join(["a node lacks what this recipe needs", *lines]))


def _spread(versions: Iterable[tuple[str, str | None]]) -> str | None:
    """Says which nodes have which version, or returns None if they all have the same."""
    nodes_by_version = _nodes_by(versions)
    if len(nodes_by_version) == 1:
        return None
    return "; ".join(f"{version or 'absent'} on {nodes}" for version, nodes in nodes_by_version.items())


def _nodes_by(findings: Iterable[tuple[str, T]]) -> dict[T, str]:
    nodes: defaultdict[T, list[str]] = defaultdict(list)
    for node, finding in findings:
        nodes[finding].append(node)
    return {finding: ", ".join(names) for finding, names in nodes.items()}
