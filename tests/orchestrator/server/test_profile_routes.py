import pytest


def test_the_fields_are_optional_and_the_replies_name_the_files(api):
    assert api.post("/start_profile").json() == {"success": True, "num_steps": 5, "files": ["None/5"]}
    assert api.post("/start_profile?num_steps=100", json={"instance": 0}).json()["files"] == ["0/100"]
    assert api.post("/stop_profile").json() == {"success": False, "files": ["trace"], "failures": ["rank 1: full"]}


@pytest.mark.parametrize(
    ("route", "sent", "status", "words"),
    [
        ("start", {"json": {"num_steps": 0}}, 400, "from 1 to 100"),
        ("start", {"json": {"num_steps": 101}}, 400, "from 1 to 100"),
        ("start", {"json": {"num_steps": 1.5}}, 400, "whole number"),
        ("start", {"json": {"output_dir": "x"}}, 400, "takes num_steps and instance"),
        ("start", {"headers": {"Origin": "http://localhost:3000"}}, 403, "a web page may not"),
        ("stop", {"json": {"instance": 0}}, 400, "takes none"),
    ],
)
def test_a_mistake_is_refused(api, route, sent, status, words):
    reply = api.post(f"/{route}_profile", **sent)
    assert (reply.status_code, words in reply.json()["error"]["message"]) == (status, True)
