"""Serve a sharded Kimi K3 from a recipe.

with kimi_launch.launch("demo", port=0) as deployment:
    client = openai.OpenAI(base_url=f"{deployment.url}/v1", api_key="none")
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kimi_launch.orchestrator.launcher.deployment import Deployment, launch
    from kimi_launch.orchestrator.preflight.report import Report
    from kimi_launch.orchestrator.preflight.verdict import check
    from kimi_launch.orchestrator.recipe import RecipeError
    from kimi_launch.workers.spec.errors import LaunchError

__all__ = ["Deployment", "LaunchError", "RecipeError", "Report", "check", "launch"]

# Imported on first use: workers and kernels must run on a box without the orchestrator's libraries.
_HOMES = {
    "Deployment": "orchestrator.launcher.deployment",
    "LaunchError": "workers.spec.errors",
    "RecipeError": "orchestrator.recipe",
    "Report": "orchestrator.preflight.report",
    "check": "orchestrator.preflight.verdict",
    "launch": "orchestrator.launcher.deployment",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
