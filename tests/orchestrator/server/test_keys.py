"""Named keys: their file, its changes, and the routes that need an admin's."""

import logging
import re
import threading
import time
from contextlib import contextmanager

import pytest
from starlette.responses import PlainTextResponse
from starlette.routing import Route, Router
from starlette.testclient import TestClient

from kimi_launch import LaunchError
from kimi_launch.orchestrator.recipe import keys_file
from kimi_launch.orchestrator.recipe.keys_file import ApiKey, parse_keys, read_keys_file
from kimi_launch.orchestrator.server import key_ring
from kimi_launch.orchestrator.server.auth import RequireKey
from kimi_launch.orchestrator.server.key_ring import KeyRing
from tests.orchestrator.server.harness import served_model, serving, wait_until

FILE = "- name: Zoë\n  key: 0012e3\n- {name: 7, key: 'no', admin: Yes}\n"
KEYS = (ApiKey("Zoë", "0012e3"), ApiKey("7", "no", admin=True))
DAMAGED = {
    "": "is empty",
    "[]": "is empty",
    "SECRET": "is not a list",
    "alice: SECRET": "is not a list",
    "- SECRET": "entry 1 may have only",
    "- {name: a, key:SECRET}": "entry 1 may have only",
    "- {name: a, key: b}\n- {name: a, key: *SECRET}": "line 2 is not valid YAML",
    "- {name: a, key: 'SECRET": "line 1 is not valid YAML",
    "- {SECRET: a, SECRET: b}": "line 1 is not valid YAML",
    "- name: a\n  key: !SECRET": "entry 1 needs a key",
    "- {name: SECRET}": "entry 1 needs a key",
    "- {name: a, key: SECRETé}": "entry 1 needs a key",
    "- {name: a, key: [SECRET]}": "entry 1 needs a key",
    "- {key: SECRET}": "entry 1 needs a name",
    '- {name: "a\\nb", key: SECRET}': "entry 1 needs a name",
    "- {name: a, key: b, admin: SECRET}": "entry 1 must have true or false",
    "- {name: a, key: SECRET}\n- {name: b, key: SECRET}": "entry 2 has the same key as entry 1",
}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def one(key):
    return f"- {{name: someone, key: {key}}}\n"


@contextmanager
def serving_file(path, warnings=None):
    ring = KeyRing("own", read_keys_file(str(path)), str(path), ([] if warnings is None else warnings).append)
    with serving(served_model(), ring) as api:
        api.takes = lambda key: api.get("/version", headers=bearer(key)).is_success
        yield api


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(key_ring, "POLL_S", 0.01)


@pytest.mark.parametrize(
    "saved",
    [
        FILE.encode(),
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.encode("cp1252"),
        ("---\n# the team\n" + FILE.replace("  ", "\u00a0\u00a0").replace("e3", "e3  ").rstrip()).encode(),
        '[{"name": "Zoë", "key": "0012e3", "admin": null}, {"name": 7, "key": "no", "admin": true}]'.encode(),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_keys(saved):
    assert parse_keys(saved, "keys") == KEYS


@pytest.mark.parametrize(("text", "words"), DAMAGED.items())
def test_a_damaged_file_is_refused_without_a_word_of_it(text, words):
    with pytest.raises(LaunchError, match=words) as refusal:
        parse_keys(text.encode(), "keys")
    assert "SECRET" not in str(refusal.value)


def test_the_limits_are_reached_and_then_refused():
    full = "".join(f"- {{name: a, key: k{i}, admin: no}}\n" for i in range(keys_file.MAX_KEYS))
    assert len(parse_keys(full.encode(), "keys")) == keys_file.MAX_KEYS
    for text in (full + one("more"), "- a\n" * 20_000, "#" * 2**20):
        with pytest.raises(LaunchError, match="past the limit of 1,000 keys"):
            parse_keys(text.encode(), "keys")


def test_every_route_but_those_of_inference_needs_an_admin(tmp_path):
    (tmp_path / "keys").write_text(FILE)
    with serving_file(tmp_path / "keys") as api:
        listing = api.post("/chat/completions", headers=bearer("0012e3"))
        assert listing.status_code == 404
        routes = re.findall(r"POST (/[\w/]+)", listing.json()["error"]["message"].partition("the routes are")[2])
        refused = {route for route in routes if api.post(route, headers=bearer("0012e3")).status_code == 403}
        assert refused == {"/restart", "/reset_prefix_cache", "/start_profile", "/stop_profile"}
        assert api.backend.resets == 0
        for route in refused:
            assert api.post(route).status_code == 401
            assert api.post(route, headers=bearer("0012e3")).json()["error"]["code"] == "admin_key_required"
            as_anthropic = {"x-api-key": "0012e3", "anthropic-version": "2023-06-01"}
            assert api.post(route, headers=as_anthropic).json()["error"]["type"] == "permission_error"
            for headers in (bearer("own"), bearer("no"), bearer("0012e3") | {"x-api-key": "no"}):
                assert api.post(route, headers=headers).status_code == 200
        api.headers.update(bearer("0012e3"))
        assert api.complete().is_success
        assert api.get("/metrics").is_success


def test_a_new_route_is_guarded_and_is_told_the_name_of_the_key():
    router = Router([Route("/new", lambda request: PlainTextResponse(request.state.key_name), methods=["GET", "PUT"])])
    client = TestClient(RequireKey(router, KeyRing("own", KEYS), router.routes))
    assert [client.get("/new", headers=bearer(key)).text for key in ("own", "0012e3")] == ["default", "Zoë"]
    assert [client.put("/new", headers=bearer(key)).status_code for key in ("no", "0012e3")] == [200, 403]


def test_an_edit_a_rename_and_a_swapped_link_each_replace_the_keys(tmp_path):
    path, target, staged = tmp_path / "keys", tmp_path / "target", tmp_path / "staged"
    target.write_text(one("k0"))
    path.symlink_to(target)

    def rename(text):
        staged.write_text(text)
        staged.replace(target)

    def swap_link(text):
        (tmp_path / "other").write_text(text)
        staged.symlink_to(tmp_path / "other")
        staged.replace(path)

    with serving_file(path) as api:
        for number, change in enumerate((path.write_text, rename, swap_link)):
            assert api.takes(f"k{number}")
            change(one(f"k{number + 1}"))
            wait_until(lambda old=f"k{number}": not api.takes(old))
        assert api.takes("k3")
        assert api.takes("own")


def test_a_damaged_empty_or_missing_file_keeps_the_keys_with_one_warning(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    path, staged, warnings = tmp_path / "keys", tmp_path / "staged", []
    path.write_text(one("SECRET"))
    with serving_file(path, warnings) as api:
        for count, text in enumerate((one("*SECRET"), "", None), 1):
            if text is None:
                path.unlink()
            else:
                staged.write_text(text)
                staged.replace(path)
            wait_until(lambda count=count: len(warnings) >= count)
            time.sleep(10 * key_ring.POLL_S)
            assert (len(warnings), api.takes("SECRET")) == (count, True)
        path.write_text(one("mended"))
        wait_until(lambda: api.takes("mended"))
    assert all("stay in force" in each and each in caplog.text for each in warnings)
    assert "SECRET" not in caplog.text


def test_half_a_key_is_never_taken_and_a_hung_disk_holds_up_no_request(tmp_path, monkeypatch):
    (tmp_path / "keys").write_text(one("old"))
    reads, hanging, mended = [b"- name: a\n  key: n", b"- name: a\n  key: ne"], threading.Event(), threading.Event()

    def read_slowly(_):
        if reads:
            return reads.pop(0)
        hanging.set()
        mended.wait(30)
        return b"- name: a\n  key: new"

    monkeypatch.setattr(key_ring, "read_bytes", read_slowly)
    with serving_file(tmp_path / "keys") as api:
        assert hanging.wait(10)
        assert [api.takes(key) for key in ("old", "n", "ne")] == [True, False, False]
        mended.set()
        wait_until(lambda: api.takes("new"))
