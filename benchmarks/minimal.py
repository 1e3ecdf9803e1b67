"""The least that a turn can cost on chatsvc's own stack, as straight-line code. Its stages are the budget for ours.

It checks a token, commits the message against a limit, streams the reply, and commits that with a search entry and a
row of the ledger. It has no recall, summary, validation, deadline, cancellation or lease.
"""

import logging
import re
import socket
from functools import lru_cache

import jwt
import orjson
import redis
import Stemmer
import tiktoken
from flask import request
from psycopg_pool import ConnectionPool

from benchmarks.peers import SYSTEM, Peer, said
from tests.support.api import SECRET

TABLES = """
    SELECT pg_advisory_xact_lock(1);
    CREATE TABLE IF NOT EXISTS least_sessions (id text PRIMARY KEY, turns int NOT NULL DEFAULT 0);
    CREATE TABLE IF NOT EXISTS least_rates (name text PRIMARY KEY, used int);
    CREATE TABLE IF NOT EXISTS least_turns (
        session text, number int, message text, reply text, tokens int, PRIMARY KEY (session, number));
    CREATE TABLE IF NOT EXISTS least_terms (session text, number int, terms text[]);
    CREATE INDEX IF NOT EXISTS least_search ON least_terms USING gin (terms);
    CREATE TABLE IF NOT EXISTS least_ledger (name text PRIMARY KEY, tokens bigint)"""
BEGIN = """WITH counted AS (UPDATE least_sessions SET turns = turns + 1 WHERE id = %(session)s RETURNING turns),
    rate AS (INSERT INTO least_rates VALUES (%(user)s, 1) ON CONFLICT (name) DO UPDATE SET used = least_rates.used + 1)
    INSERT INTO least_turns SELECT %(session)s, turns, %(message)s FROM counted RETURNING number"""
FINISH = """WITH entry AS (INSERT INTO least_terms VALUES (%(session)s, %(number)s, string_to_array(%(terms)s, ' '))),
    charge AS (INSERT INTO least_ledger VALUES (%(user)s, %(tokens)s)
        ON CONFLICT (name) DO UPDATE SET tokens = least_ledger.tokens + excluded.tokens)
    UPDATE least_turns SET reply = %(reply)s, tokens = %(tokens)s WHERE session = %(session)s AND number = %(number)s"""


def encoded(*turn):
    return orjson.dumps(said(turn))[1:-1]


class Minimal(Peer):
    def set_up(self):
        self.redis = redis.Redis.from_url(self.redis_url)
        self.pool = ConnectionPool(self.database_url, max_size=10, kwargs={"autocommit": True}, open=True)
        self.encoding, self.stemmer = tiktoken.get_encoding("cl100k_base"), Stemmer.Stemmer("english")
        self.user_of = lru_cache(lambda header: jwt.decode(header.split()[1], SECRET, ["HS256"])["sub"])
        self.lines = []  # idle connections to the model
        self.query(TABLES)

    def query(self, sql, **values):
        with self.pool.connection() as connection:
            return connection.execute(sql, values or None)

    def seed(self, session, turns):
        self.query("INSERT INTO least_sessions VALUES (%(session)s)", session=session)
        self.redis.rpush(session, *(encoded(*turn) for turn in turns[-self.kept // 2 :]))

    def turn(self, session, message):
        return "".join(self.stream(session, message))

    def stream(self, session, message):
        user = self.user_of(request.headers["Authorization"])
        return self.reply(user, session, self.begin(user, session, message), message)

    def reply(self, user, session, number, message):
        pieces = []
        for piece in self.ask(self.prompt(session, message)):
            pieces.append(piece)
            yield piece
        self.finish(user, session, number, message, "".join(pieces))

    def begin(self, user, session, message):
        return self.query(BEGIN, user=user, session=session, message=message).fetchone()[0]

    def prompt(self, session, message):
        messages = [orjson.dumps(SYSTEM), *self.redis.lrange(session, 0, -1), encoded(message)]
        return b'{"model": "0", "stream": true, "messages": [%s]}' % b",".join(messages)

    def ask(self, body):
        line = self.lines.pop() if self.lines else socket.create_connection((self.model.host, self.model.port))
        line.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        rest = b""
        while not rest.endswith(b"0\r\n\r\n"):
            *events, rest = (rest + line.recv(65536)).split(b"\n\n")
            chunks = [orjson.loads(it.partition(b"data: ")[2]) for it in events if not it.endswith(b"[DONE]")]
            yield "".join([it["choices"][0]["delta"].get("content", "") for it in chunks])
        self.lines.append(line)

    def finish(self, user, session, number, message, reply):
        text = f"{message}\n{reply}"
        tokens = len(self.encoding.encode_ordinary(text))
        terms = " ".join(set(self.stemmer.stemWords(re.findall(r"\w+", text.lower()))))
        self.query(FINISH, user=user, session=session, number=number, reply=reply, tokens=tokens, terms=terms)
        added = self.redis.pipeline(transaction=False).rpush(session, encoded(message, reply))
        added.ltrim(session, -self.kept // 2, -1).execute()
        logging.getLogger(__name__).warning("turn %s %s", session, number)
