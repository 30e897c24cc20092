"""`launch` takes a recipe through preflight to a server that answers, and cleans up after it."""

import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from kimi_launch.orchestrator.cluster.machine import require_machine
from kimi_launch.orchestrator.cluster.protocol import ControllerArgs, Ready, Reserved, ResourceRequest
from kimi_launch.orchestrator.cluster.ray_env import make_scratch, token_file
from kimi_launch.orchestrator.cluster.run_folder import DeploymentFailed, lasting_run_folder, open_run_folder, publish
from kimi_launch.orchestrator.cluster.slurm_allocation import job_id
from kimi_launch.orchestrator.config.hardware import GPUS
from kimi_launch.orchestrator.config.resolve import num_replicas
from kimi_launch.orchestrator.config.topology import ranks_per_node
from kimi_launch.orchestrator.controller.kv_events.ports import require_ports
from kimi_launch.orchestrator.launcher.controller_process import ControllerProcess
from kimi_launch.orchestrator.launcher.display import Display
from kimi_launch.orchestrator.launcher.https import https_urls
from kimi_launch.orchestrator.launcher.requeued import claim_kept_port, kept_key
from kimi_launch.orchestrator.launcher.srun import JoinSteps
from kimi_launch.orchestrator.launcher.wait_for_nodes import ExpectedNodes, find_expected_nodes, wait_for_nodes
from kimi_launch.orchestrator.monitoring.recorders import require_tracing_extra
from kimi_launch.orchestrator.preflight.verdict import prepare, require_feasible
from kimi_launch.orchestrator.recipe import Recipe, RecipeSource, given, read_recipe
from kimi_launch.orchestrator.recipe.keys_file import read_keys_file
from kimi_launch.orchestrator.recipe.reading import with_defaults
from kimi_launch.orchestrator.utils.addresses import default_address, is_loopback, own_address
from kimi_launch.orchestrator.utils.api_key import read_api_key
from kimi_launch.orchestrator.utils.listener import url_of
from kimi_launch.orchestrator.utils.tls import Certificate
from kimi_launch.workers.spec.errors import LaunchError


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """A deployment is a running server that is ready for requests, with the addresses and keys for reaching it."""

    url: str  # http://host:port or https://host:port, without /v1
    local_url: str  # the URL for this machine: loopback, if the server listens on every address
    node_address: str  # the address by which others reach this machine
    recipe: Recipe
    max_seq_len: int  # the one in force, which the recipe may leave out
    api_key: str | None = field(repr=False)
    api_key_file: Path | None
    ca_file: Path | None  # With TLS, it holds this machine's authorities and the server's own chain.
    dashboard_url: str | None
    dashboard_token_file: Path | None  # None on the user's own cluster
    run_dir: Path
    _controller: ControllerProcess = field(repr=False)

    def wait(self, timeout_s: float | None = None) -> None:
        """Blocks for this long, or for good. Raises `LaunchError` if the deployment fails meanwhile."""
        self._controller.watch(timeout_s)


@contextmanager
def launch(
    recipe: RecipeSource,
    overrides: Sequence[str] = (),
    *,
    model: str | os.PathLike[str] | None = None,
    gpu: str | None = None,
    host: str | None = None,
    port: int | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    ray_address: str | None = None,
    node_address: str | None = None,
    nodes_started: bool = False,
    quiet: bool = False,
) -> Iterator[Deployment]:
    """Serves `recipe` for the length of a `with` block. `overrides` are texts as for `--set`.

    Raises `LaunchError` on entry if the deployment is refused or does not start, and on exit if it
    failed in between.
    """
    flags = {"model": model, "cluster.gpu": gpu, "server.host": host, "server.port": port}
    recipe = read_recipe(recipe, overrides, values=given(flags))
    with ExitStack() as stack:
        display = stack.enter_context(closing(Display(quiet=quiet)))
        lasting = lasting_run_folder(run_dir)
        earlier = lasting.earlier_run() if lasting else None
        if lasting and earlier:  # that run may have been killed, and this one may yet be refused
            with suppress(OSError):
                lasting.endpoint.unlink()

        # Whatever can be refused at once comes before anything slow.
        inputs, report = require_feasible(recipe)
        for warning in report.warnings:
            display.warn(warning.message)
        require_tracing_extra(recipe.server)
        resources = ResourceRequest(report.gpu, report.nodes, ranks_per_node(recipe))
        if ray_address is None:
            require_machine(resources, GPUS)
        expected = (
            find_expected_nodes(resources.nodes, node_address, nodes_started)
            if ray_address is None
            else ExpectedNodes()
        )
        reachable_at = _reachable_address(expected, node_address)
        key_file = None if recipe.server.api_key_file is None else Path(recipe.server.api_key_file)
        api_key = None if key_file is None else read_api_key(key_file, "server.api_key_file")
        named_keys = read_keys_file(recipe.server.api_keys_file) if recipe.server.api_keys_file is not None else ()
        certificate = Certificate(tls.cert_file, tls.key_file) if (tls := recipe.server.tls) else None
        listener = stack.enter_context(claim_kept_port(recipe.server, earlier, display.warn))
        # Beside named keys, which may be withdrawn at any time, the launcher's own clients need one that lasts.
        lacks_key = api_key is None and (bool(named_keys) or not is_loopback(listener.getsockname()[0]))
        if lacks_key and not named_keys and job_id() is None:
            raise LaunchError(
                f"listening on {recipe.server.host} needs an API key: put one in a file and pass "
                "--set server.api_key_file=FILE, or stay on 127.0.0.1 and use `ssh -L`"
            )
        if recipe.kv_events:
            require_ports(recipe.kv_events, num_replicas(recipe))
        run_folder = stack.enter_context(open_run_folder(lasting, with_defaults(recipe), report.to_json()))
        if expected.others:
            stack.callback(run_folder.withdraw_invitation)
        if lacks_key:
            key_file, api_key = run_folder.api_key, kept_key(run_folder, earlier) or secrets.token_hex(32)
            publish(key_file, f"{api_key}\n", mode=0o600)
        run_folder.record_run(listener.getsockname()[1])

        scratch = make_scratch()
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        controller_args = ControllerArgs(
            resources=resources,
            ray_address=ray_address,
            scratch=scratch,
            run_folder=run_folder,
            listener_fd=listener.fileno(),
            api_key=api_key,
            named_keys=named_keys,
            home=str(Path.home()),
            node_address=expected.address,
            looks_up_names=bool(recipe.server.image_hosts or recipe.server.otlp_traces_endpoint or recipe.kv_events),
        )
        controller = ControllerProcess(controller_args, display.show, recipe.supervision.drain_timeout_s)
        stack.enter_context(controller.keeping_failure())
        steps = stack.enter_context(closing(JoinSteps(run_folder)))  # closed once the controller has stopped
        stack.callback(controller.stop)
        url, local_url = url_of(listener, reachable_at), url_of(listener)
        listener.close()  # the controller has it now
        if certificate:
            url, local_url = https_urls(certificate, url, local_url, display.warn)
            publish(run_folder.ca_file, certificate.ca_bundle())

        if ray_address is None:
            display.say("starting Ray")
            if expected.others:
                token = token_file(scratch).read_text()
                wait_for_nodes(
                    expected, controller, steps, run_folder, token, display, recipe.supervision.startup_timeout_s
                )
        else:
            display.say(f"joining Ray at {ray_address}")
            controller.expect(Reserved)  # download nothing for a cluster that has no room
        controller.send(prepare(inputs))
        dashboard_url = controller.expect(Reserved).dashboard_url
        controller.expect(Ready)

        dashboard_token_file = token_file(scratch) if ray_address is None else None
        stack.callback(run_folder.withdraw_endpoint, os.getpid())  # before the drain, which takes no new requests
        run_folder.write_endpoint(
            url=url,
            api_key_file=key_file and str(key_file.absolute()),
            ca_file=certificate and str(run_folder.ca_file),
            dashboard_url=dashboard_url,
            dashboard_token_file=dashboard_token_file and str(dashboard_token_file),
            pid=os.getpid(),
        )
        deployment = Deployment(
            url=url,
            local_url=local_url,
            node_address=reachable_at,
            recipe=recipe,
            max_seq_len=inputs.settings.max_seq_len,
            api_key=api_key,
            api_key_file=key_file,
            ca_file=run_folder.ca_file if certificate else None,
            dashboard_url=dashboard_url,
            dashboard_token_file=dashboard_token_file,
            run_dir=run_folder.path,
            _controller=controller,
        )
        try:
            yield deployment
        except DeploymentFailed:
            raise
        except Exception:
            controller.raise_if_failed()  # a client's error may be only the symptom
            raise
        controller.raise_if_failed()


def _reachable_address(expected: ExpectedNodes, node_address: str | None) -> str:
    if node_address is not None:
        return own_address(node_address)
    return default_address() if is_loopback(expected.address) else expected.address
