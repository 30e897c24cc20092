import math

import pytest

from kimi_launch.orchestrator.chat.json_limits import MAX_CONTAINERS, MAX_MEMBERS, MAX_VALUES
from kimi_launch.orchestrator.server.body import MAX_BODY_BYTES

NOT_NUMBERS = [math.nan, math.inf, -math.inf, 1e300, 10**400, "1", True, [1]]
BAD_VALUES = {
    "prompt": [
        *(None, "", [], [[]], ["a", ""], 5, {}, "x" * 64, [1, "a"], [1, [1]], [[[1]]]),
        *([token] for token in (512, -1, 2**70, True, 1.0, None, math.nan)),
        [[1], [512]],
        ["a"] * 1025,
    ],
    "max_tokens": [-1, 1.5, 63, *NOT_NUMBERS],
    "temperature": [-0.1, *NOT_NUMBERS],
    "top_p": [0, 1.1, *NOT_NUMBERS],
    "top_k": [-2, *NOT_NUMBERS],
    "seed": [2**64, -(2**63) - 1, *NOT_NUMBERS],
    "n": [0, 1025, *NOT_NUMBERS],
    "presence_penalty": [2.5, *NOT_NUMBERS],
    "frequency_penalty": [-2.5, *NOT_NUMBERS],
    "repetition_penalty": [0, 1e-300, *NOT_NUMBERS],
    "logprobs": [-1, 21, *NOT_NUMBERS],
    "logit_bias": [
        *({key: 1} for key in ("512", "-1", "x", "", "1.5", "9" * 30, "\ud800")),
        *({"1": value} for value in NOT_NUMBERS),
    ],
    "stop": [1, [1], "x" * 1025, ["x"] * 65],
    "stop_token_ids": [1, [512], [-1], [True]],
    "stream": ["yes", 1],
    "stream_options": [True, {"include_usage": 1}],
    "model": [1],
    "cache_salt": [1, ["a"], "", "x" * 1025],
    "best_of": [2],
    "suffix": ["x"],
    "image_data": [["data:,"], [1]],
    "min_p": [-0.1, 1.1, *NOT_NUMBERS],
    "min_tokens": [-1, 1.5, *NOT_NUMBERS],
    "response_format": [{"type": "json_object"}],
}


def refusal(response, status=400):
    assert response.status_code == status, response.request.content[:100]
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code", "request_id"}
    return error


@pytest.mark.parametrize("field", BAD_VALUES)
def test_a_bad_value_is_refused_by_name(api, field):
    for value in BAD_VALUES[field]:
        assert refusal(api.complete(**{field: value}))["param"] == field
    assert not api.backend.requests


BAD_BODIES = {
    "empty": b"",
    "cut off": b'{"prompt": "a',
    "not an object": b'["a"]',
    "not UTF-8": b'{"prompt": "\xff"}',
    "an encoded surrogate": b'{"prompt": "\xed\xa0\x80"}',
    "deep": b'{"prompt": ' + b"[" * 50_000 + b"]" * 50_000 + b"}",
    "deep after NaN": b'{"x": NaN, "prompt": ' + b"[" * 50_000,
    "endless integer": b'{"prompt": "a", "seed": ' + b"9" * 100_000 + b"}",
    "endless exponent": b'{"prompt": "a", "temperature": 1e999999}',
}


@pytest.mark.parametrize("body", BAD_BODIES.values(), ids=BAD_BODIES)
def test_a_bad_body_is_refused(api, body):
    refusal(api.post("/v1/completions", content=body))
    assert not api.backend.requests


def test_a_body_is_json_whatever_it_is_labelled(api):
    form = {"content-type": "application/x-www-form-urlencoded"}
    assert api.post("/v1/completions", content=b'\xef\xbb\xbf{"prompt": "a"}', headers=form).is_success


def test_refusals_give_the_numbers(api):
    message = refusal(api.complete(prompt=[1] * 10, max_tokens=55))["message"]
    assert all(number in message for number in ("10", "55", "64", "54"))
    assert "1024" in refusal(api.complete(prompt=["a"] * 33, n=32))["message"]


@pytest.mark.slow
def test_an_oversized_body_is_refused_even_without_a_length(api):
    refusal(api.post("/v1/completions", content=b" " * (MAX_BODY_BYTES + 1)), 413)
    assert api.post("/v1/completions", content=iter([b" " * MAX_BODY_BYTES, b" "])).status_code == 413


@pytest.mark.parametrize("lead", ["", '"', "\\", '\\"'])
def test_arrays_are_limited_but_brackets_in_strings_are_not(api, lead):
    assert api.complete(user=lead + "[{" * MAX_CONTAINERS).is_success
    assert "arrays" in refusal(api.complete(user=lead, other=[[]] * MAX_CONTAINERS))["message"]


@pytest.mark.parametrize("shift", range(4))
def test_a_long_string_is_not_mistaken_for_structure(api, shift):
    assert api.complete(user="x" * shift + '\\"[,' * 600_000).is_success


@pytest.mark.slow
def test_values_are_limited(api):
    assert "values" in refusal(api.complete(other=[0] * (MAX_VALUES + 1)))["message"]
    assert "members" in refusal(api.complete(other=dict.fromkeys(range(MAX_MEMBERS))))["message"]


def test_unknown_routes_and_methods_use_the_same_shape(api):
    for path in ("/v1/other", "/docs", "/redoc", "/openapi.json"):
        refusal(api.get(path), 404)
    refusal(api.get("/v1/completions"), 405)


@pytest.mark.parametrize(("path", "status"), [("/chat/completions", 404), ("/v1/chat/completions", 405)])
def test_a_wrong_route_is_told_the_right_ones(api, path, status):
    message = refusal(api.get(path), status)["message"]
    assert f"no route 'GET {path}'" in message
    assert "POST /v1/chat/completions" in message
