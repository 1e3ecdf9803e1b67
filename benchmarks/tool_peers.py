"""The peers that run tools, each with its own loop, its PostgreSQL store and its default durability.

They call the model and the tool through bare urllib3, which is faster than the clients that their users would have.
"""

from benchmarks.peers import SYSTEM, AgentsSdk, LangGraph, said

ORDER = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}
TOOL = {"description": "Looks up an order.", "parameters": ORDER}


def ask(server, messages):
    tools = [{"type": "function", "function": {"name": "look_up", **TOOL}}]
    body = {"model": "0", "messages": [SYSTEM, *messages], "tools": tools}
    return server.request("POST", "/v1/chat/completions", json=body).json()["choices"][0]["message"]


def tool_on(server):
    def look_up(order: str) -> str:
        """Looks up an order."""
        return server.request("POST", "/tool", json={"order": order}).data.decode()

    return look_up


class LangGraphWithTool(LangGraph):
    def build_graph(self):
        from langchain_core.messages import RemoveMessage, convert_to_openai_messages
        from langgraph.graph import START, MessagesState, StateGraph
        from langgraph.prebuilt import ToolNode, tools_condition

        def answer(state):
            messages = state["messages"]
            answered = ask(self.model, convert_to_openai_messages(messages))
            old = [] if answered.get("tool_calls") else messages[: 1 - 2 * self.kept]
            return {"messages": [*(RemoveMessage(id=it.id) for it in old), answered]}

        graph = StateGraph(MessagesState).add_node(answer).add_node("tools", ToolNode([tool_on(self.model)]))
        return (
            graph.add_edge(START, "answer").add_conditional_edges("answer", tools_condition).add_edge("tools", "answer")
        )

    def turn(self, session, message):
        state = self.graph.invoke({"messages": said([message])}, {"configurable": {"thread_id": session}})
        return state["messages"][-1].content


class AgentsSdkWithTool(AgentsSdk):
    def set_up(self):
        from agents import Agent, Model, ModelResponse, RunConfig, Runner, SessionSettings, Usage, function_tool
        from agents.models.chatcmpl_converter import Converter
        from openai.types.chat import ChatCompletionMessage

        super().set_up()
        server, look_up = self.model, tool_on(self.model)

        class BareModel(Model):
            async def get_response(self, system_instructions, input, *_, **__):
                answered = ChatCompletionMessage(**ask(server, Converter.items_to_messages(input)))
                return ModelResponse(Converter.message_to_output_items(answered), Usage(), None)

            def stream_response(self, *_, **__):
                raise NotImplementedError

        @function_tool(name_override="look_up")
        async def without_a_thread(order: str) -> str:
            return look_up(order)

        agent = Agent("assistant", model=BareModel(), tools=[without_a_thread])
        config = RunConfig(session_settings=SessionSettings(limit=2 * self.kept))
        self.start = lambda session, message: Runner.run(agent, message, session=session, run_config=config)

    def turn(self, session, message):
        return self.run(self.start(self.session(session), message)).final_output


TOOL_PEERS = {"LangGraph": LangGraphWithTool, "Agents SDK": AgentsSdkWithTool}
