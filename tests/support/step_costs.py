"""Cost models of the shipped recipes."""

from kimi_launch.orchestrator.config.topology import gpu_name, ranks_per_node
from kimi_launch.orchestrator.preflight.reading import read_input
from kimi_launch.orchestrator.recipe import read_recipe
from kimi_launch.orchestrator.simulator.cost.model import CostModel
from kimi_launch.orchestrator.simulator.cost.profile import shipped_profile


def cost_model(name, *overrides, change=lambda settings: settings):
    recipe = read_recipe(name, overrides)
    settings = change(read_input(recipe)[0].settings)
    return CostModel(settings, shipped_profile(gpu_name(recipe)), ranks_per_node(recipe))
