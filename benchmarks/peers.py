"""The peers, each in its fastest form behind Flask, gunicorn and gevent, and the floor.

All call the model through bare urllib3 without streaming, check no token, and take no lock on the session. Where a
library can limit history by a count of messages, it does that and counts no tokens.
"""

import asyncio
import json
import threading

import psycopg
import redis
import urllib3
from flask import Flask, request

from benchmarks.text import TOKENS_IN, TOKENS_OUT, past

BUDGET = 3000
KEPT = 2 * (BUDGET // (TOKENS_IN + TOKENS_OUT + 12))
SYSTEM = {"role": "system", "content": "You are a helpful assistant."}


def said(*turns):
    return [
        {"role": role, "content": it} for turn in turns for role, it in zip(("user", "assistant"), turn, strict=False)
    ]


class Peer:
    def __init__(self, database_url, redis_url, model_url):
        self.database_url, self.redis_url = database_url, redis_url
        self._model = urllib3.connection_from_url(model_url, maxsize=32)
        self.set_up()

    def complete(self, history, message):
        body = {"model": "0", "messages": [SYSTEM, *history, *said([message])]}
        return self._model.request("POST", "/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]


class Floor(Peer):
    """One Redis read, the model call, one commit. It runs in the benchmark's own process, with no HTTP in front."""

    def set_up(self):
        self.redis = redis.Redis.from_url(self.redis_url)
        self.sql = psycopg.connect(self.database_url, autocommit=True)
        self.sql.execute(
            "CREATE TABLE IF NOT EXISTS floor (id bigserial PRIMARY KEY, session text, message text, reply text)"
        )

    def seed(self, session, turns):
        self.redis.set(session, json.dumps(said(*turns)[-KEPT:]))

    def turn(self, session, message):
        reply = self.complete(json.loads(self.redis.get(session)), message)
        self.sql.execute("INSERT INTO floor (session, message, reply) VALUES (%s, %s, %s)", (session, message, reply))
        return reply


class StreamingFloor(Floor):
    """The same, but it reads the reply token by token, as chatsvc always does."""

    def complete(self, history, message):
        body = {"model": "0", "stream": True, "messages": [SYSTEM, *history, *said([message])]}
        lines = self._model.request("POST", "/v1/chat/completions", json=body).data.splitlines()
        chunks = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
        return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)


class LangChain(Peer):
    """Its Redis history, which commits nothing to SQL and has no way to read only the end."""

    def set_up(self):
        from langchain_community.chat_message_histories import RedisChatMessageHistory
        from langchain_core import messages

        self.messages, self.histories = messages, {}
        self.open = lambda session: RedisChatMessageHistory(session, self.redis_url)

    def history(self, session):
        return self.histories.get(session) or self.histories.setdefault(session, self.open(session))

    def seed(self, session, turns):
        self.history(session).add_messages(self.messages.convert_to_messages(said(*turns)))

    def turn(self, session, message):
        reply = self.complete(self.messages.convert_to_openai_messages(self.history(session).messages[-KEPT:]), message)
        self.seed(session, [(message, reply)])
        return reply


class LangGraph(Peer):
    """Its PostgreSQL checkpointer, with old messages removed from the state and one checkpoint for each turn."""

    def set_up(self):
        from langchain_core.messages import AIMessage, RemoveMessage, convert_to_openai_messages
        from langgraph.checkpoint.postgres import PostgresSaver
        from langgraph.graph import START, MessagesState, StateGraph
        from psycopg_pool import ConnectionPool

        def answer(state):
            *history, asked = state["messages"]
            reply = self.complete(convert_to_openai_messages(history), asked.content)
            return {"messages": [*(RemoveMessage(id=it.id) for it in history[: 2 - KEPT]), AIMessage(reply)]}

        self.saver = PostgresSaver(
            ConnectionPool(self.database_url, max_size=10, kwargs={"autocommit": True}, open=True)
        )
        self.graph = StateGraph(MessagesState).add_node(answer).add_edge(START, "answer").compile(self.saver)

    def seed(self, session, turns):
        self.saver.setup()
        self.graph.update_state({"configurable": {"thread_id": session}}, {"messages": said(*turns)[-KEPT:]}, "answer")

    def turn(self, session, message):
        state = self.graph.invoke(
            {"messages": said([message])}, {"configurable": {"thread_id": session}}, durability="exit"
        )
        return state["messages"][-1].content


class AsyncPeer(Peer):
    """One event loop and one asyncpg pool for each worker."""

    def set_up(self):
        from sqlalchemy.ext.asyncio import create_async_engine

        self.engine = create_async_engine(self.database_url.replace("://", "+asyncpg://"), pool_size=10)
        self.loop, self.sessions = asyncio.new_event_loop(), {}
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def session(self, name):
        if name not in self.sessions:
            self.sessions[name] = self.open(name)
        return self.sessions[name]


class AgentsSdk(AsyncPeer):
    """`SQLAlchemySession` with a limit, and without the SDK's runner."""

    def open(self, name):
        from agents.extensions.memory import SQLAlchemySession

        return SQLAlchemySession(name, engine=self.engine, create_tables=True)

    def seed(self, session, turns):
        self.run(self.session(session).add_items(said(*turns)))

    def turn(self, session, message):
        reply = self.complete(self.run(self.session(session).get_items(KEPT)), message)
        self.seed(session, [(message, reply)])
        return reply


class LlamaIndex(AsyncPeer):
    """`Memory` on PostgreSQL, with one long-lived object for each session."""

    def open(self, name):
        from llama_index.core.memory import Memory

        return Memory.from_defaults(
            name, token_limit=BUDGET, chat_history_token_ratio=1, token_flush_size=BUDGET // 2, async_engine=self.engine
        )

    def seed(self, session, turns):
        from llama_index.core.storage.chat_store.sql import MessageStatus

        memory, messages = self.session(session), self.converted(turns)
        for first in range(0, len(messages) - KEPT, 1000):
            self.run(
                memory.sql_store.add_messages(session, messages[:-KEPT][first : first + 1000], MessageStatus.ARCHIVED)
            )
        self.run(memory.aput_messages(messages[-KEPT:]))

    def turn(self, session, message):
        history = [{"role": it.role.value, "content": it.content} for it in self.run(self.session(session).aget())]
        reply = self.complete(history, message)
        self.run(self.session(session).aput_messages(self.converted([(message, reply)])))
        return reply

    def converted(self, turns):
        from llama_index.core.llms import ChatMessage

        return [ChatMessage(**it) for it in said(*turns)]


PEERS = {"LangGraph": LangGraph, "Agents SDK": AgentsSdk, "LlamaIndex": LlamaIndex, "LangChain": LangChain}


def application(name, *urls):
    peer, app = PEERS[name](*urls), Flask(__name__)

    @app.post("/seed/<session>")
    def seed(session):
        peer.seed(session, past(request.json["turns"]))
        return {}

    @app.post("/api/v1/sessions/<session>/turns")
    def turn(session):
        return {"reply": peer.turn(session, request.json["message"])}

    return app
