"""Programs that change nothing but their base URL. Each takes a tool call, a second turn and a structured reply."""

import asyncio

import agents
import openai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from tests.support import uploads
from tests.support.api import Chat, token
from tests.support.model import calls, says, thinks
from tests.support.openai_api import said

pytestmark = pytest.mark.slow
EXPECTED = [("Weather in Oslo?", "It is sunny."), ("As JSON?", '{"city": "Oslo"}')]


class Place(BaseModel):
    city: str


def weather(city: str) -> str:
    """The weather in a city."""
    return f"sunny in {city}"


@pytest.fixture
def node(shared_node, model):
    """Its users have no scope, and may not supply history."""
    model.script(calls(("weather", {"city": "Oslo"})), thinks("Good.", "It is ", "sunny."), says('{"city": "Oslo"}'))
    return shared_node(profile={"allow": ["tools", "instructions"], "show_reasoning": True})


def record(node, model):
    """The turns of each session, once the model has seen the tool's result in the second turn."""
    assert "sunny in Oslo" in model.said
    return [[(it["message"], it["reply"]) for it in Chat(node.api, s["id"]).turns()] for s in node.api.all("sessions")]


def test_the_sdks_chat_completions(node, user, model):
    messages, tools = said("Weather in Oslo?"), [openai.pydantic_function_tool(Place, name="weather")]
    with user.chat.completions.stream(model="default", messages=messages, tools=tools) as stream:
        messages.append(asking := stream.get_final_completion().choices[0].message)
    [call] = asking.tool_calls
    messages.append({"role": "tool", "tool_call_id": call.id, "content": weather(call.function.parsed_arguments.city)})
    messages.append(user.chat.completions.create(model="default", messages=messages, tools=tools).choices[0].message)
    answer = user.chat.completions.parse(model="default", messages=messages + said("As JSON?"), response_format=Place)
    assert (answer.choices[0].message.parsed, record(node, model)) == (Place(city="Oslo"), [EXPECTED])


def test_the_sdks_responses(node, user, model):
    tools = [openai.pydantic_function_tool(Place, name="weather")]
    with user.responses.stream(model="default", input="Weather in Oslo?", tools=tools) as stream:
        first = stream.get_final_response()
    [call] = first.output
    outputs = [{"type": "function_call_output", "call_id": call.call_id, "output": weather(call.parsed_arguments.city)}]
    second = user.responses.create(model="default", input=outputs, previous_response_id=first.id)
    third = user.responses.parse(model="default", input="As JSON?", previous_response_id=second.id, text_format=Place)
    assert (third.output_parsed, record(node, model)) == (Place(city="Oslo"), [EXPECTED])
    user.responses.delete(third.id)
    with pytest.raises(openai.NotFoundError):
        user.responses.retrieve(third.id)


def test_the_sdks_files(user, model):
    model.scripted.clear()
    file = user.files.create(file=("terms.pdf", uploads.pdf("Returns take nine days.")), purpose="user_data")
    response = user.responses.create(input=said([{"type": "input_file", "file_id": file.id}]))
    assert ("nine days" in model.said[0], user.files.retrieve(file.id)) == (True, file)
    assert user.responses.input_items.list(response.id).data[0].content[0].filename == "terms.pdf"
    assert user.files.content(file.id).read().startswith(b"%PDF")
    assert user.files.delete(user.files.create(file=("a.txt", b"a"), purpose="user_data").id).deleted


@pytest.mark.parametrize("memory", ["list", "chat completions", "previous response", "conversation", "session"])
@pytest.mark.parametrize("streamed", [False, True])
def test_the_agents_sdk(node, model, memory, streamed):
    async def run(agent, given, **options):
        options["run_config"] = agents.RunConfig(tracing_disabled=True)
        if not streamed:
            return await agents.Runner.run(agent, given, **options)
        result = agents.Runner.run_streamed(agent, given, **options)
        async for _ in result.stream_events():
            pass
        return result

    async def converse():
        async with openai.AsyncOpenAI(base_url=f"{node.url}/v1", api_key=token(scope="")) as client:
            kind = agents.OpenAIChatCompletionsModel if memory == "chat completions" else agents.OpenAIResponsesModel
            tools = [agents.function_tool(weather)]
            agent, options = (
                agents.Agent("Helper", instructions="Help.", model=kind("default", client), tools=tools),
                {},
            )
            if memory == "session":
                options["session"] = session = agents.OpenAIConversationsSession(openai_client=client)
            if memory == "conversation":
                options["conversation_id"] = (await client.conversations.create()).id
            first = await run(agent, "Weather in Oslo?", **options)
            if memory == "previous response":
                options["previous_response_id"] = first.last_response_id
            given = "As JSON?" if options else first.to_input_list() + said("As JSON?")
            second = await run(agent.clone(output_type=Place), given, **options)
            # A session of the SDK's is a conversation of its own, beside the one in which the model answered.
            assert record(node, model) == [EXPECTED] * (2 if memory == "session" else 1)
            if memory == "session":
                assert (await session.pop_item())["role"] == "assistant"
                assert (await session.get_items())[-1]["role"] == "user"
                await session.clear_session()
            return first.final_output, second.final_output

    agents.set_tracing_disabled(True)
    assert asyncio.run(converse()) == ("It is sunny.", Place(city="Oslo"))


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")  # LangChain's, about its own parsed replies
@pytest.mark.parametrize("use_responses_api", [False, True])
@pytest.mark.parametrize("streaming", [False, True])
def test_langchain(node, model, use_responses_api, streaming):
    options = {"base_url": f"{node.url}/v1", "api_key": token(scope=""), "use_responses_api": use_responses_api}
    llm, weather_tool = ChatOpenAI(model="default", streaming=streaming, **options), tool(weather)
    messages = [HumanMessage("Weather in Oslo?")]
    messages.append(llm.bind_tools([weather_tool]).invoke(messages))
    messages.append(weather_tool.invoke(messages[-1].tool_calls[0]))
    messages.append(llm.bind_tools([weather_tool]).invoke(messages))
    place = llm.with_structured_output(Place).invoke([*messages, HumanMessage("As JSON?")])
    assert (place, record(node, model)) == (Place(city="Oslo"), [EXPECTED])
