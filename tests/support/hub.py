"""The real models that tests use. Each is downloaded from the Hugging Face hub once."""

from contextlib import suppress
from functools import cache

import pytest

from chatsvc.domain.errors import SetupError
from chatsvc.models import hub

# They share one tokenizer and one template.
CHAT_MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
SMALL_MODEL = CHAT_MODELS[0]
SMALL_EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@cache
def _is_on_hub(name):
    with suppress(SetupError):
        return bool(hub.tokenizer_folder(name))
    return False


def chat_model(choices=CHAT_MODELS):
    """The first that the hub has, since a mirror may lack some."""
    return next(filter(_is_on_hub, choices), None) or pytest.skip(f"the hub has none of {', '.join(choices)}")


def own_tokenizer():
    return f"hf:{chat_model()}"
