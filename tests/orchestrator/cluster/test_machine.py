import socket

import pytest

from kimi_launch import LaunchError
from kimi_launch.orchestrator.cluster.machine import require_machine, visible_gpus
from kimi_launch.orchestrator.cluster.protocol import ResourceRequest
from kimi_launch.orchestrator.utils.listener import claim_port, open_port, url_of

KINDS = ["b200", "gb200", "h100", "rtx-pro-6000"]


@pytest.fixture
def install_gpus(tmp_path, monkeypatch):
    def install(name, count):
        tool = tmp_path / "nvidia-smi"
        tool.write_text("#!/bin/sh\n" + "".join(f"echo '{i}, GPU-{i}f3a, {name}'\n" for i in range(count)))
        tool.chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return install


@pytest.mark.parametrize(("mask", "count"), [("", 0), ("3,1", 2), ("0,9,1", 1), ("GPU-2f", 1), ("-1", 0)])
def test_only_visible_gpus_count(install_gpus, monkeypatch, mask, count):
    install_gpus("NVIDIA B200", 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    assert visible_gpus() == ["NVIDIA B200"] * count


@pytest.mark.parametrize(
    ("name", "count", "refusal"),
    [
        ("NVIDIA B200", 0, "needs 8 b200 GPUs, and this machine has no GPU"),
        ("NVIDIA B200", 4, "has 4 x NVIDIA B200"),
        ("NVIDIA GB200", 8, "--gpu gb200"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 8, "--gpu rtx-pro-6000"),
    ],
)
def test_too_few_gpus_or_another_kind_are_refused(install_gpus, name, count, refusal):
    install_gpus(name, count)
    with pytest.raises(LaunchError, match=refusal):
        require_machine(ResourceRequest("b200", nodes=1, ranks_per_node=8), KINDS)


@pytest.mark.parametrize("name", ["NVIDIA B200", "NVIDIA Graphics Device"])
def test_the_right_gpus_do_for_one_node_or_as_one_of_two(install_gpus, name):
    install_gpus(name, 8)
    require_machine(ResourceRequest("b200", nodes=1, ranks_per_node=8), KINDS)
    require_machine(ResourceRequest("b200", nodes=2, ranks_per_node=8), KINDS)


def test_a_claimed_port_is_taken_even_before_it_listens():
    with claim_port("127.0.0.1", 0) as first, pytest.raises(LaunchError, match="already in use"):
        claim_port("127.0.0.1", first.getsockname()[1])


def test_a_port_can_be_claimed_again_straight_after_serving():
    with open_port(claim_port("127.0.0.1", 0).detach()) as listener:
        address = listener.getsockname()
        with socket.create_connection(address):
            listener.accept()[0].close()  # the side that closes first lingers
    with open_port(claim_port(*address).detach()) as listener:
        assert url_of(listener) == f"http://127.0.0.1:{address[1]}"
