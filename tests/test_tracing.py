"""Spans, as a collector gets them from `chatsvc serve`."""

import signal

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.api import ok
from tests.support.model import calls, refuses, says
from tests.support.node import Node
from tests.support.receiver import Receiver

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
HEADERS = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "vendor=1"}


def spans_in(requests):
    exports = [ExportTraceServiceRequest.FromString(raw) for raw, _ in requests]
    return [span for it in exports for of in it.resource_spans for scope in of.scope_spans for span in scope.spans]


def attributes(span):
    return {it.key: getattr(it.value, it.value.WhichOneof("value")) for it in span.attributes}


@pytest.mark.long
def test_a_turn_is_one_trace_with_no_text_and_is_passed_on(lite, shop, model, receiver):
    settings = lite.settings(profile={"before_turn": receiver.url, "max_turns": 1})
    with Receiver() as collector, Node(settings, OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=collector.url) as node:
        collector.answer = lambda _: 200
        chat = node.api.session().add(*[("My zebra is grey", "Noted, zebra.")] * 3)
        usage = {"prompt_tokens": 900, "completion_tokens": 7}
        model.script(calls(("look_up", {"order": "zebra"})), says("Grey zebra.", usage=usage))
        ok(node.api.post(f"{chat.path}/turns", HEADERS, message="What colour is my zebra?"))
        forwarded = [model.headers["traceparent"], shop.last_request[1]["traceparent"]]
        model.script(refuses(500, {"error": {"message": "zebra"}}))
        chat.send("Thanks")
        node.process.send_signal(signal.SIGTERM)
        node.process.wait(60)
    spans = spans_in(collector.requests)
    ours = sorted((it for it in spans if it.trace_id.hex() == TRACE), key=lambda it: it.start_time_unix_nano)
    hook, turn, recall, first, tool, second = ours
    names = ["before_turn", "invoke_agent default", "retrieval recall", "chat scripted", "execute_tool look_up"]
    assert [it.name for it in ours] == [*names, "chat scripted"]
    assert ({it.parent_span_id.hex() for it in (hook, turn)}, turn.trace_state) == ({PARENT}, "vendor=1")
    assert {it.parent_span_id for it in (recall, first, tool, second)} == {turn.span_id}
    assert forwarded == [f"00-{TRACE}-{it.span_id.hex()}-01" for it in (second, tool)]
    expected = {"gen_ai.request.model": "scripted", "gen_ai.usage.input_tokens": 900, "gen_ai.operation.name": "chat"}
    assert attributes(second).items() >= expected.items()
    assert (attributes(turn)["gen_ai.conversation.id"], attributes(tool)["gen_ai.tool.name"]) == (chat.id, "look_up")
    failed = sorted((it.name, attributes(it)["error.type"]) for it in spans if it.status.code)
    assert failed == [("chat scripted", "model_error"), ("invoke_agent default", "model_error")]
    assert not any(b"zebra" in raw for raw, _ in collector.requests)


def test_with_no_collector_a_valid_traceparent_is_still_forwarded_and_only_for_its_request(lite, model):
    chat = lite.start().session()
    for headers, forwarded in [(HEADERS, HEADERS["traceparent"]), ({}, None), ({"traceparent": "nonsense"}, None)]:
        ok(chat.api.post(f"{chat.path}/turns", headers, message="Hi"))
        assert model.headers["traceparent"] == forwarded
