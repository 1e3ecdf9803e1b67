"""The peers, each in its fastest form behind Flask, gunicorn and gevent, and the floor.

All call the model through bare urllib3, check no token, and take no lock on the session. Where a library can limit
history by a count of messages, it does that and counts no tokens. Only if the client asks for a stream do they read the
reply as one, and then they pass each token on as it comes.
"""

import asyncio
import json
import pkgutil
import threading

import psycopg
import redis
import urllib3
from flask import Flask, Response, request

from benchmarks.text import TOKENS_IN, TOKENS_OUT
from benchmarks.workload import past

BUDGET, LARGE_BUDGET = 3000, 96_000
SYSTEM = {"role": "system", "content": "You are a helpful assistant."}


def said(*turns):
    return [
        {"role": role, "content": it} for turn in turns for role, it in zip(("user", "assistant"), turn, strict=False)
    ]


class Peer:
    """A subclass reads a session's `history`, and adds turns to it with `save`."""

    def __init__(self, database_url, redis_url, model_url, budget=BUDGET):
        self.database_url, self.redis_url = database_url, redis_url
        self.budget, self.kept = budget, 2 * (budget // (TOKENS_IN + TOKENS_OUT + 12))
        self.model = urllib3.connection_from_url(model_url, maxsize=32)
        self.set_up()

    def seed(self, session, turns):
        self.save(session, turns)

    def turn(self, session, message):
        reply = self.complete(self.history(session), message)
        self.save(session, [(message, reply)])
        return reply

    def stream(self, session, message):
        pieces = []
        for piece in self.pieces(self.history(session), message):
            pieces.append(piece)
            yield piece
        self.save(session, [(message, "".join(pieces))])

    def complete(self, history, message):
        body = {"model": "0", "messages": [SYSTEM, *history, *said([message])]}
        return self.model.request("POST", "/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]

    def pieces(self, history, message):
        body = {"model": "0", "stream": True, "messages": [SYSTEM, *history, *said([message])]}
        for chunk in self.model.request("POST", "/v1/chat/completions", json=body, preload_content=False).stream():
            if piece := json.loads(chunk.partition(b"\n")[0][6:])["choices"][0]["delta"].get("content"):
                yield piece


class Floor(Peer):
    """One Redis read, the model call, one commit. It runs in the benchmark's own process, with no HTTP in front."""

    def set_up(self):
        self.redis = redis.Redis.from_url(self.redis_url)
        self.sql = psycopg.connect(self.database_url, autocommit=True)
        self.sql.execute(
            "CREATE TABLE IF NOT EXISTS floor (id bigserial PRIMARY KEY, session text, message text, reply text)"
        )

    def seed(self, session, turns):
        self.redis.set(session, json.dumps(said(*turns)[-self.kept :]))

    def history(self, session):
        return json.loads(self.redis.get(session))

    def save(self, session, turns):
        self.sql.execute("INSERT INTO floor (session, message, reply) VALUES (%s, %s, %s)", (session, *turns[0]))


class LangChain(Peer):
    """Its Redis history, which commits nothing to SQL and has no way to read only the end."""

    def set_up(self):
        from langchain_community.chat_message_histories import RedisChatMessageHistory
        from langchain_core import messages

        self.messages, self.histories = messages, {}
        self.open = lambda session: RedisChatMessageHistory(session, self.redis_url)

    def stored(self, session):
        return self.histories.get(session) or self.histories.setdefault(session, self.open(session))

    def history(self, session):
        return self.messages.convert_to_openai_messages(self.stored(session).messages[-self.kept :])

    def save(self, session, turns):
        self.stored(session).add_messages(self.messages.convert_to_messages(said(*turns)))


class LangGraph(Peer):
    """Its PostgreSQL checkpointer, with old messages removed from the state and one checkpoint for each turn."""

    def set_up(self):
        from langgraph.checkpoint.postgres import PostgresSaver
        from psycopg_pool import ConnectionPool

        pool = ConnectionPool(self.database_url, max_size=10, kwargs={"autocommit": True}, open=True)
        self.saver = PostgresSaver(pool)
        self.graph = self.build_graph().compile(self.saver)

    def build_graph(self):
        from langchain_core.messages import AIMessage, RemoveMessage, convert_to_openai_messages
        from langgraph.config import get_stream_writer
        from langgraph.graph import START, MessagesState, StateGraph

        def streamed(history, message):
            write = get_stream_writer()
            return "".join(write(piece) or piece for piece in self.pieces(history, message))

        def answer(state, config):
            *history, asked = state["messages"]
            ask = streamed if config["configurable"].get("streamed") else self.complete
            reply = ask(convert_to_openai_messages(history), asked.content)
            removed = [RemoveMessage(id=it.id) for it in history[: 2 - self.kept]]
            return {"messages": [*removed, AIMessage(reply)]}

        return StateGraph(MessagesState).add_node(answer).add_edge(START, "answer")

    def seed(self, session, turns):
        self.saver.setup()
        self.graph.update_state(
            {"configurable": {"thread_id": session}}, {"messages": said(*turns)[-self.kept :]}, "answer"
        )

    def turn(self, session, message):
        state = self.graph.invoke(
            {"messages": said([message])}, {"configurable": {"thread_id": session}}, durability="exit"
        )
        return state["messages"][-1].content

    def stream(self, session, message):
        config = {"configurable": {"thread_id": session, "streamed": True}}
        return self.graph.stream({"messages": said([message])}, config, stream_mode="custom", durability="exit")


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

    def history(self, session):
        return self.run(self.session(session).get_items(self.kept))

    def save(self, session, turns):
        self.run(self.session(session).add_items(said(*turns)))


class LlamaIndex(AsyncPeer):
    """`Memory` on PostgreSQL, with one long-lived object for each session."""

    def open(self, name):
        from llama_index.core.memory import Memory

        return Memory.from_defaults(
            name,
            token_limit=self.budget,
            chat_history_token_ratio=1,
            token_flush_size=self.budget // 2,
            async_engine=self.engine,
        )

    def seed(self, session, turns):
        from llama_index.core.storage.chat_store.sql import MessageStatus

        memory, messages = self.session(session), self.converted(turns)
        for first in range(0, len(messages) - self.kept, 1000):
            self.run(
                memory.sql_store.add_messages(
                    session, messages[: -self.kept][first : first + 1000], MessageStatus.ARCHIVED
                )
            )
        self.run(memory.aput_messages(messages[-self.kept :]))

    def history(self, session):
        return [{"role": it.role.value, "content": it.content} for it in self.run(self.session(session).aget())]

    def save(self, session, turns):
        self.run(self.session(session).aput_messages(self.converted(turns)))

    def converted(self, turns):
        from llama_index.core.llms import ChatMessage

        return [ChatMessage(**it) for it in said(*turns)]


PEERS = {"LangGraph": LangGraph, "Agents SDK": AgentsSdk, "LlamaIndex": LlamaIndex, "LangChain": LangChain}


def application(name, *arguments):
    peer, app = pkgutil.resolve_name(name)(*arguments), Flask(__name__)

    @app.post("/seed/<session>")
    def seed(session):
        peer.seed(session, past(request.json["turns"]))
        return {}

    @app.post("/api/v1/sessions/<session>/turns")
    def turn(session):
        if request.json.get("stream"):
            return Response(_events(peer.stream(session, request.json["message"])), mimetype="text/event-stream")
        return {"reply": peer.turn(session, request.json["message"])}

    return app


def _events(pieces):
    reply = ""
    for piece in pieces:
        reply += piece
        yield f"event: delta\ndata: {json.dumps({'text': piece})}\n\n"
    yield f"event: done\ndata: {json.dumps({'reply': reply})}\n\n"
