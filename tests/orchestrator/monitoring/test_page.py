import pytest

from tests.orchestrator.server.harness import serving, wait_until
from tests.support.deployments.browser import chromium, sign_in

pytestmark = pytest.mark.browser

MARKUP = '</script><img src=x onerror="window.hit = 1"><b>bold</b> &amp; $style'
NAME = f"model {MARKUP}"
KEY = "open sesame&?#"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()


def test_it_asks_for_the_key_and_keeps_it_out_of_urls(api, page):
    urls = []
    assert [api.complete(n=0).status_code for _ in range(3)] == [400] * 3
    page.on("request", lambda request: urls.append(request.url))
    page.goto(str(api.base_url))
    for wrong in ("wrong", "钥匙"):
        sign_in(page, wrong)
        page.get_by_text("refused that key").wait_for()
    assert page.locator("[data-rank]").count() == 0
    sign_in(page, KEY)
    page.locator("[data-rank='3']").wait_for()
    page.reload()
    page.locator("[data-rank='3']").wait_for()
    assert {*urls, page.url} == {f"http://127.0.0.1:{api.port}/{path}" for path in ("", "overview")}
    node = page.locator("#nodes .card", has_text="Node node-1")
    assert node.locator("[data-rank='3'] td").all_inner_texts()[:7] == [
        *("3", "follower", "idle", "17", "100.0 GiB", "153.0 GiB", "160.0 GiB")
    ]
    assert (page.inner_text("#failed"), page.inner_text("#failed + span")) == ("3", "3 with 400")
    assert page.inner_text("#drafts") == "75%"
    assert page.is_hidden("#instances")
    assert page.inner_text("#fallbacks") == "route falls back from triton to torch: it differs. Slower."


def test_stages_get_a_column(api, page):
    for rank in api.backend.report["ranks"]:
        rank["stage"] = rank["rank"] // 2
    wait_until(lambda: "stage" in api.get("/overview").json()["ranks"][0])
    page.goto(str(api.base_url))
    sign_in(page, KEY)
    page.locator("[data-rank='3']").wait_for()
    assert page.locator("[data-rank='3'] td").all_inner_texts()[:3] == ["3", "1", "follower"]


def test_instances_get_a_table_and_a_column(fleet, page):
    page.goto(str(fleet.base_url))
    sign_in(page, KEY)
    page.locator("[data-instance='1']").wait_for()
    cells = page.locator("[data-instance='1'] td").all_inner_texts()
    assert cells == ["1", "decode", "TEP2", "restarting", "0", "9", "12", "1", "rank 3 <b>[died]"]
    assert page.locator("[data-rank='3'] td").all_inner_texts()[:3] == ["3", "1", "follower"]
    assert (page.inner_text("#resumed"), page.inner_text("#handed-over")) == ("4", "10")


def test_users_text_is_shown_as_text(api, page):
    report = api.backend.report
    api.backend.reason = f"trouble {MARKUP}"
    report["ranks"][0] |= {"node": MARKUP, "phase": MARKUP, "role": MARKUP}
    report["kernel_fallbacks"][0]["reason"] = MARKUP
    report |= {"parallel_config": MARKUP, "dashboard_url": "javascript:window.hit = 1", "state": "restarting"}
    wait_until(lambda: api.get("/overview").json()["state"] == "restarting")
    complaints = []
    page.on("console", lambda message: "401" in message.text or complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error))
    page.goto(str(api.base_url))
    sign_in(page, KEY)
    page.locator("[data-rank='0']").wait_for()
    assert (page.inner_text("#model"), page.inner_text("#trouble")) == (NAME, api.backend.reason)
    assert page.inner_text("#state") == "restarting"
    assert page.inner_text("#nodes").count(MARKUP) == 3
    assert MARKUP in page.inner_text("#fallbacks")
    assert page.locator("img, a[href]").count() == page.get_by_text("bold", exact=True).count() == 0
    assert page.evaluate("window.hit") is None
    assert not complaints


def test_it_needs_no_key_where_there_is_none_and_says_when_the_server_has_gone(model, page):
    with serving(model) as api:
        page.goto(str(api.base_url))
        page.locator("#state", has_text="serving").wait_for()
        assert page.is_hidden("#sign-in")
    page.locator("#state", has_text="unreachable").wait_for()
