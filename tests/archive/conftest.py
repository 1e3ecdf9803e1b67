import pytest

from tests.support.model import refuses, says

USAGE = {"prompt_tokens": 40, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 10}}


@pytest.fixture
def fill(model):
    """Fills a stack with a little of everything, over two days in Shanghai. Returns its API and three chats."""

    def fill(stack, **settings):
        profile = {"max_turns": 2}
        model.summaries_apart = False
        api = stack.start(timezone="Asia/Shanghai", profile=profile, **settings)
        stack.clock.set("2026-12-24T15:59:00Z")
        model.script(says("晴", usage=USAGE), refuses(500), says("Half", finish="length", usage=USAGE))
        weather = api.session(title="Forecast", metadata={"plan": "pro", "seats": 3})
        weather.say("明天北京的天气 AI 100% 订单SO-2026-0042", key="k")
        weather.send("go on")
        weather.say("go on")
        weather.rate(3, "down", "太短")
        stack.clock.advance(minutes=2)
        model.script(says("Sent", usage=USAGE), says("Sent again", usage=USAGE))
        bobs = api.signed_in("bob@example.com", "developer").session(profile="email")
        bobs.say("parcel")
        bobs.say("parcels", replaces=1)
        bobs.api.post(f"{bobs.path}/close")
        stack.clock.advance(minutes=2)
        model.default = says("Noted", usage=USAGE)
        long = api.session().add(("My badge is B-77.", "Ok."), ("b", "c"), ("d", "e"), ("f", "g"))
        long.say("more")
        stack.settle()
        long.say("Which badge?")
        stack.settle()
        return api, weather, bobs, long

    return fill
