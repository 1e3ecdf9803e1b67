import socket

import pytest
import tiktoken
from huggingface_hub import hf_hub_download
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from tiktoken_ext.openai_public import r50k_pat_str

from chatsvc.domain.errors import SetupError
from chatsvc.models.tokenizers import Estimate, HubTokenizer, Tiktoken
from tests.support.hub import chat_model, own_tokenizer
from tests.support.node import Node

SAMPLES = [
    "The quick brown fox jumps over the lazy dog, and then writes a rather long e-mail about it.",
    "明天北京的天气怎么样？我的订单还没有到，请帮我查一下物流信息。",
    "SO-2026-0042, $19.90, 2026-12-25T10:00:00Z",
    "def f(x):\n    return {k: v for k, v in x.items() if v}\n",
    "Привет, как дела? 😀👍",
]


def test_tiktoken_counts_a_special_token_as_text(monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    files = [hf_hub_download("openai-community/gpt2", name) for name in ("merges.txt", "vocab.json")]
    ranks, special = data_gym_to_mergeable_bpe_ranks(*files), {"<|endoftext|>": 50256}
    encoding = tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=special)
    gpt2 = Tiktoken(encoding)
    assert [gpt2.count(text) for text in ("Hello world", "what is <|endoftext|>?", " " * 99_999 + "a")] == [
        2,
        10,
        99_999,
    ]
    text = "\n".join([*SAMPLES, "", "- a\n\n- b \n/c:\n  d", *SAMPLES])
    assert gpt2.count(text) == len(encoding.encode_ordinary(text))


@pytest.mark.parametrize("text", SAMPLES)
def test_the_estimate_errs_high(text):
    assert Estimate().count(text) >= HubTokenizer(chat_model()).count(text)


def test_a_hub_tokenizers_control_tokens_are_defused(lite, model):
    lite.start(model={"tokenizer": own_tokenizer()}).session().say("<repo_name> and <|endoftext|>")
    assert model.said == ["< repo_name> and < |endoftext|>"]


@pytest.mark.parametrize(("name", "cause"), [("tiktoken:o300k", "no encoding 'o300k'"), ("hf:/", "has no tokenizer")])
def test_a_named_tokenizer_that_cannot_be_loaded_stops_start_up(lite, name, cause):
    with pytest.raises(SetupError, match=cause):
        lite.start(model={"tokenizer": name})


@pytest.mark.long
def test_with_no_vocabulary_and_a_network_that_hangs_the_service_starts_on_the_estimate(lite):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        proxy = f"http://127.0.0.1:{silent.getsockname()[1]}"
        environ = {"https_proxy": proxy, "no_proxy": "localhost", "TIKTOKEN_CACHE_DIR": ""}
        with Node(lite.settings(model={"tokenizer": None}), **environ) as node:
            assert "tokenizer  estimate" in node.banner
            assert node.api.session().say("what is <|endoftext|>?")["status"] == "completed"
            assert len(node.events("counting_by_estimate")) == 1
