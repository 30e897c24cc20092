import pytest


@pytest.mark.parametrize("sent", [{}, {"json": {}}, {"json": {"instance": 0}}, {"params": {"instance": 0}}])
def test_the_instance_is_optional_and_comes_from_the_body_or_the_query(api, sent):
    assert api.post("/restart", **sent).json() == {"success": True, "restarted": [0]}


@pytest.mark.parametrize(
    ("sent", "status", "words"),
    [
        ({"json": {"instance": 1}}, 400, "there is no instance 1"),
        ({"json": {"instanse": 0}}, 400, "unknown field 'instanse'"),
        ({"params": {"index": 0}}, 400, "unknown field 'index'"),
        ({"json": {"instance": True}}, 400, "whole number"),
        ({"json": {"instance": "0"}}, 400, "whole number"),
        ({"params": {"instance": "9" * 5000}}, 400, "whole number"),
        ({"content": b"[0]"}, 400, "object"),
        ({"headers": {"Origin": "http://localhost:3000"}}, 403, "a web page may not"),
    ],
)
def test_a_mistake_restarts_nothing(api, sent, status, words):
    reply = api.post("/restart", **sent)
    assert (reply.status_code, words in reply.json()["error"]["message"]) == (status, True)
