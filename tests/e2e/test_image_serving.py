"""Images through the real command, real Ray actors and HTTP, on DEP2, where the router has a choice to make."""

import openai
import pytest
from PIL import Image

from tests.support.deployments.server import served
from tests.support.golden import LOGIT_TOLERANCE, MODELS
from tests.support.images import FOLDER, PAD, TWO_IMAGES, data_url, encoded

pytestmark = pytest.mark.ray

URLS = [data_url((FOLDER / name).read_bytes()) for name in TWO_IMAGES["images"]]
GREEDY = {"temperature": 0, "max_tokens": 16, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
# Chunks and pages both end inside the images.
SMALL = ["tensor_parallel_size=2", "max_num_tokens=13", "max_batch_size=4", "kv_cache_config.tokens_per_block=16"]


@pytest.fixture(scope="module")
def server():
    with served("mini", f"model={MODELS['mini-k3']}", "enable_attention_dp=true", *SMALL) as server:
        yield server


def post(server, prompt, urls, **fields):
    return server.client.post("/v1/completions", json=GREEDY | {"prompt": prompt, "image_data": urls} | fields)


def plain(colour):
    return data_url(encoded(Image.new("RGB", (56, 28), colour)))


def test_two_images_cold_and_from_the_cache(server):
    for cached, choices in [(0, 1), (48, 1), (48, 2)]:
        reply = post(server, TWO_IMAGES["prompt"], URLS, n=choices).raise_for_status().json()
        assert reply["usage"]["prompt_tokens"] == TWO_IMAGES["prompt_tokens"]
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
        for choice in reply["choices"]:
            assert choice["token_ids"] == TWO_IMAGES["greedy"]
            assert choice["logprobs"]["token_logprobs"] == pytest.approx(TWO_IMAGES["logprobs"], abs=LOGIT_TOLERANCE)


def test_the_same_text_finds_each_images_own_entry(server):
    """The repeats come in another order, so taking turns would send them to the wrong replica."""
    replies = [
        post(server, [1, PAD, *range(20)], [plain(colour)], max_tokens=1).raise_for_status().json()
        for colour in ("red", "blue", "blue", "red")
    ]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 0, 16, 16]
    red, blue, *again = (reply["choices"][0]["logprobs"]["token_logprobs"][0] for reply in replies)
    assert abs(red - blue) > 2 * LOGIT_TOLERANCE
    assert again == pytest.approx([blue, red], abs=LOGIT_TOLERANCE)


def test_the_openai_client_sends_an_image(server):
    def ask(url):
        content = [{"type": "text", "text": "What is this?"}, {"type": "image_url", "image_url": {"url": url}}]
        messages = [{"role": "user", "content": content}]
        return client.chat.completions.create(
            model="kimi-k3", messages=messages, max_tokens=1, extra_body={"return_token_ids": True}
        )

    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        assert ask(URLS[1]).prompt_token_ids.count(PAD) == 18
        for url, reason in [(URLS[1][:-400], "damaged"), (f"{server.url}/health", "server.image_hosts")]:
            with pytest.raises(openai.BadRequestError, match=reason) as refusal:
                ask(url)
            assert refusal.value.param.startswith("messages[0].content[1]")
