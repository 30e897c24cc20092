import json
from dataclasses import replace

import pytest

from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.model_config import read_config
from tests.orchestrator.server.harness import END_OF_MSG, EOS, MINI, served_model, serving


def with_vocab(size):
    return replace(read_config(MINI), vocab_size=size, vision=None)


def test_end_ids_come_from_the_generation_config_or_else_the_config(tmp_path):
    assert served_model().end_ids == {EOS, END_OF_MSG}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"eos_token_id": 7}}))
    assert served_model(tmp_path).end_ids == {7}
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [8, 9, 512]}))
    assert served_model(tmp_path).end_ids == {8, 9}
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": "8"}))
    with pytest.raises(LaunchError, match=r"generation_config\.json"):
        served_model(tmp_path)


def test_without_a_tokenizer_only_ids_work(tmp_path):
    with serving(served_model(tmp_path)) as api:
        choice = api.choice(prompt=[1], max_tokens=2, return_token_ids=True, logprobs=0)
        assert (choice["text"], choice["token_ids"]) == ("", [97, 98])
        assert choice["logprobs"]["tokens"] == ["token_id:97", "token_id:98"]
        for fields in ({"prompt": "Hi"}, {"prompt": [1], "stop": "x"}):
            assert "no tokenizer" in api.complete(**fields).json()["error"]["message"]


def test_text_beyond_a_smaller_models_vocabulary_is_refused():
    with serving(served_model(model=with_vocab(128))) as api:
        assert api.complete(prompt="e").status_code == 200
        assert "outside the vocabulary" in api.complete(prompt="é").json()["error"]["message"]


@pytest.mark.slow
def test_a_million_ids_of_a_larger_models_vocabulary_fit_in_a_body():
    with serving(served_model(model=with_vocab(163_840), max_seq_len=2**20)) as api:
        api.backend.play([163_839, 97])
        prompt = [163_839] * (2**20 - 2)
        assert api.choice(prompt=prompt)["text"] == "a"
        assert api.complete(prompt=prompt, n=17).json()["error"]["param"] == "n"


def test_a_prompt_that_needs_chunked_prefill_says_so():
    with serving(served_model(enable_chunked_prefill=False)) as api:
        assert api.complete(prompt=[1] * 32).status_code == 200
        assert "enable_chunked_prefill" in api.complete(prompt=[1] * 33).json()["error"]["message"]
