"""Profiles: their files, and fitting their coefficients."""

import json
import random

import pytest

from kimi_launch.orchestrator.config.hardware import GPUS
from kimi_launch.orchestrator.simulator.cost.fitting import Sample, fit, relative_errors
from kimi_launch.orchestrator.simulator.cost.pricing import Prices
from kimi_launch.orchestrator.simulator.cost.profile import (
    SHIPPED,
    ProfileError,
    read_profile,
    shipped_profile,
    write_profile,
)
from kimi_launch.orchestrator.simulator.cost.work import Work

TRUE = {"gemm.launch_s": 9e-6, "gemm.bytes_per_s": 2e12, "gemm.flops_per_s": 3e14}


@pytest.mark.parametrize("gpu", [*GPUS, "cpu"])
def test_a_shipped_profile_is_written_back_as_it_was_read(gpu, tmp_path):
    write_profile(shipped_profile(gpu), tmp_path / "profile.json")
    assert (tmp_path / "profile.json").read_text() == (SHIPPED / f"{gpu}.json").read_text()
    origins = {name: each.origin for name, each in read_profile(tmp_path / "profile.json", gpu).coefficients.items()}
    assert origins["gemm.bytes_per_s"] == ("assumed" if gpu == "cpu" else "fitted")
    assert origins["network.launch_s"] == "assumed"


def test_a_profile_from_before_a_family_was_added_takes_its_stand_in(tmp_path):
    document = json.loads((SHIPPED / "gb300.json").read_text())
    entries = document["coefficients"]
    document["coefficients"] = {name: entries[name] for name in entries if not name.startswith("experts_fp8.")}
    (tmp_path / "p.json").write_text(json.dumps(document))
    profile = read_profile(tmp_path / "p.json")
    assert profile.coefficients["experts_fp8.flops_per_s"] == (entries["experts.flops_per_s"]["value"], "assumed")
    assert profile.coefficients["one_shot_all_reduce.launch_s"].origin == "fitted"


def with_value(value, name="gemm.bytes_per_s", origin="fitted"):
    return lambda good: good | {"coefficients": good["coefficients"] | {name: {"value": value, "origin": origin}}}


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda good: [], "it has no format_version"),
        (lambda good: good | {"format_version": 2}, "its format_version is 2, and this release reads 1"),
        (lambda good: good | {"gpu": ["a100"]}, "its gpu is .*a100"),
        (lambda good: good | {"source": "a\nb"}, "not a line of text"),
        (lambda good: good | {"coefficients": {}}, "it lacks the value and the origin of gemm.launch_s"),
        (with_value(1, "gem.launch_s"), "there is no coefficient 'gem.launch_s'"),
        *((with_value(bad), "must be a rate") for bad in (0, -1, "6e12", True, None, float("nan"), float("inf"))),
        (with_value(10**400), "is not a profile"),
        (with_value(-1e-6, "host.step_s"), "must be 0 to 60 seconds"),
        (with_value(1e12, origin="guessed"), "not one of fitted, published, assumed"),
        (lambda good: good | {"gpu": "h200"}, "is a profile of h200, and the recipe runs on b200"),
    ],
)
def test_a_bad_profile_is_refused_with_its_cause(change, complaint, tmp_path):
    (tmp_path / "p.json").write_text(json.dumps(change(json.loads((SHIPPED / "b200.json").read_text()))))
    with pytest.raises(ProfileError, match=complaint):
        read_profile(tmp_path / "p.json", "b200")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [(None, "No such file"), (b"", "not JSON"), (b"\x80\x81", "not JSON"), (b" " * 2**21, "too large")],
    ids=["absent", "empty", "binary", "huge"],
)
def test_a_file_that_is_no_profile_is_refused(content, complaint, tmp_path):
    if content is not None:
        (tmp_path / "p.json").write_bytes(content)
    with pytest.raises(ProfileError, match=complaint):
        read_profile(tmp_path / "p.json")


def samples_of(values):
    """Each has a product of some size, beside a kernel of another family."""
    rng, prices = random.Random(0), Prices(shipped_profile("b200").with_fitted(values), 1)
    sizes = [(10 ** rng.uniform(5, 9), 10 ** rng.uniform(7, 12)) for _ in range(80)]
    works = [[Work("gemm", "gemm", 1, *size, times=3), Work("torch", "elementwise", 2, 1e6)] for size in sizes]
    return [Sample(work, sum(map(prices.seconds, work))) for work in works]


def test_a_fit_finds_the_coefficients_despite_outliers_and_changes_no_others():
    start, samples = shipped_profile("b200"), samples_of(TRUE)
    disturbed = [each._replace(seconds=5 * each.seconds) for each in samples[:4]]
    fitted = fit(start, disturbed + samples[4:60], ["gemm", "experts"])
    assert {name: fitted[name] for name in TRUE} == pytest.approx(TRUE, rel=0.05)
    assert max(relative_errors(fitted, samples[60:])) < 0.05
    assert {name for name in start.coefficients if fitted.coefficients[name] != start.coefficients[name]} == set(TRUE)


def test_a_fitted_rate_stops_at_the_published_peak():
    fitted = fit(shipped_profile("b200"), samples_of(TRUE | {"gemm.flops_per_s": 1e17}), ["gemm"])
    assert fitted["gemm.flops_per_s"] == 2250e12
