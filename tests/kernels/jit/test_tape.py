import pytest
import torch

from kimi_launch.kernels.common.cpu.tape import Pool, Tape, on_host
from kimi_launch.kernels.suite import load_kernel


def assert_replays(work, x, pool=None):
    """Returns how often the tape ran the work's Python in three calls, each with other values."""
    calls = []
    tape = Tape(pool or Pool(), lambda: calls.append(None) or work(x))
    for _ in range(3):
        x.normal_()
        assert torch.equal(tape(), work(x))
    return len(calls)


@pytest.mark.numba
@torch.inference_mode()
def test_launches_and_torch_calls_are_replayed_in_their_order():
    norm, weight = load_kernel("row_norm", "numba", torch.device("cpu")), torch.randn(40)

    def work(x):
        for _ in range(3):
            x = norm(norm(x, weight, 1e-5), weight * 2, 1e-5)
            x[1:].add_(x[:1])
            x = x.T.reshape(x.shape)  # which copies, though it is declared a view
        return x

    assert assert_replays(work, torch.empty(50, 40)) == 1


def test_a_function_on_the_host_is_called_again():
    def work(x):
        positive, total = on_host(lambda y: (y.new_tensor(len(y[y > 0])), torch.tensor(sum(y.tolist()))), x)
        return x * positive + total

    assert assert_replays(work, torch.empty(30)) == 1


def test_work_that_reads_values_elsewhere_stays_eager(caplog):
    assert assert_replays(lambda x: x * x.sum().item(), torch.empty(30)) == 3
    assert "runs eagerly" in caplog.text


def test_memory_is_shared_within_a_tape_and_between_tapes():
    pool, addresses = Pool(), set()

    def work():
        held = torch.empty(1000)
        for _ in range(5):
            addresses.update([held.data_ptr(), torch.empty(900).data_ptr()])

    Tape(pool, work)()
    Tape(pool, work)()
    assert len(addresses) == 2
