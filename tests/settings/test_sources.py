import pytest

from chatsvc.domain.errors import SetupError
from chatsvc.settings import load_settings

FILE = '''port = 1
workers = 1
host = "file"
[profiles.support]
system = """第一行
Second line."""
'''


@pytest.fixture
def load(tmp_path):
    def load(content, overrides=None, **environ):
        (file := tmp_path / "chatsvc.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(file, overrides, environ)

    return load


def test_each_layer_wins_over_the_one_below_key_by_key(load):
    variables = {"CHATSVC_PORT": "2", "CHATSVC_WORKERS": "2", "CHATSVC_PROFILES__SUPPORT__CLAIMS": '["plan"]'}
    settings = load(FILE, {"port": 3}, **variables)
    support = settings.profiles["support"]
    assert (settings.host, settings.workers, settings.port) == ("file", 2, 3)
    assert (support.system, support.claims, support.continuations) == ("第一行\nSecond line.", ["plan"], 1)


def test_a_byte_order_mark_and_crlf_change_nothing(load):
    assert load(FILE.replace("\n", "\r\n").encode("utf-8-sig")) == load(FILE)


def test_empty_and_kubernetes_variables_are_passed_over(load):
    variables = {"CHATSVC_PORT": "tcp://192.0.2.1:80", "CHATSVC_SERVICE_HOST": "192.0.2.1", "CHATSVC_SECRET": ""}
    assert load("", **variables) == load("")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("prot = 1", "unknown key 'prot'"),
        ("[models.default]\ncontext = 1", "unknown key 'models.default.context'"),
        ("port = ", "line 1|end of document"),
        ('timezone = "Mars/Base"', "timezone"),
        ('[models.default]\napi_key = "k"', "api_key but no base_url"),
        ('[models.default]\nbase_url = "localhost:11434"', "base_url: should be a URL"),
        ('[models.default]\ntemplate = "chatlm"', "'chatlm'; there are: tagged"),
        ('[profiles.x]\nmodel = "big"', "profiles.x names the model 'big'"),
        ('[profiles.x]\nrefusal_patterns = ["("]', "refusal_patterns"),
        ('jwks_url = "https://idp.example.com"', "needs issuer and audience"),
        ('host = "主机"'.encode("gbk"), "not UTF-8"),
    ],
)
def test_a_mistake_is_named(load, content, cause):
    with pytest.raises(SetupError, match=cause):
        load(content)


def test_a_missing_file_and_an_unknown_variable_are_errors(tmp_path):
    with pytest.raises(SetupError, match=r"nothing\.toml"):
        load_settings(environ={"CHATSVC_CONFIG": str(tmp_path / "nothing.toml")})
    with pytest.raises(SetupError, match="unknown key 'redis_ulr'"):
        load_settings(environ={"CHATSVC_REDIS_ULR": "x"})
