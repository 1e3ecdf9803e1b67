import openai
import pytest

from tests.support.api import token


@pytest.fixture
def node(shared_node):
    return shared_node()


@pytest.fixture
def user(node):
    """The official client, with every answer checked against its types."""
    with openai.OpenAI(base_url=f"{node.url}/v1", api_key=token(scope=""), _strict_response_validation=True) as client:
        yield client


@pytest.fixture
def developer(user):
    return user.with_options(api_key=token())
