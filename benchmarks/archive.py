"""The admin queries on PostgreSQL at 100,000 and 1,000,000 turns, and chat during an export and an erasure."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from statistics import median, quantiles

from benchmarks.rig import BARE, Line, megabytes, milliseconds, rig, table
from benchmarks.text import message, words
from chatsvc.storage.sql.paging import cursor_after
from tests.support.api import ok

SIZES, SESSION_TURNS, SEED_SESSIONS, SAMPLES = (100_000, 1_000_000), 50, 20, 40
EPOCH = datetime(2025, 1, 1, tzinfo=UTC)
# The seed's rows are copied in SQL, search entries included; copy n has its own keys, users and hour.
COPY = """
INSERT INTO sessions (key, id, user_id, profile, title, metadata, turn_count, created_at, last_active_at, version,
        reindex_from)
    SELECT key + {shift}, 'c' || n || id, 'user' || n % 10, profile, title, metadata, turn_count,
        created_at + {later}, last_active_at + {later}, version, NULL FROM sessions, {copies} WHERE key <= {seeds};
INSERT INTO turns (session_key, number, user_id, profile, status, rating, created_at, message, reply)
    SELECT session_key + {shift}, number, 'user' || n % 10, profile, status, rating, created_at + {later},
        message, reply FROM {copies}, turns WHERE session_key <= {seeds} ORDER BY n;
DROP INDEX search_index_terms;
INSERT INTO search_index SELECT rowid + {shift} * 4294967296, terms FROM {copies}, search_index;
SELECT setval('sessions_key_seq', (SELECT max(key) FROM sessions))"""
INDEX = "SELECT indexdef FROM pg_indexes WHERE indexname = 'search_index_terms'"


def filled_node(stack, size):
    url = stack.postgresql.new_database()
    api = stack.start(database_url=url)
    for seed in range(SEED_SESSIONS):
        stack.clock.fixed = EPOCH + timedelta(minutes=seed)
        chat = api.session().add(*[(words(8, f"q{seed} {n}"), words(24, f"a{seed} {n}")) for n in range(SESSION_TURNS)])
        chat.rate(1, "down")
    stack.clock.fixed = None
    [(index,)] = stack.postgresql.query(INDEX, url)
    copies = f"generate_series(1, {size // SEED_SESSIONS // SESSION_TURNS - 1}) AS n"
    shift, later = f"n::bigint * {SEED_SESSIONS}", "n * interval '1 hour'"
    stack.postgresql.query(f"{COPY.format(shift=shift, later=later, copies=copies, seeds=SEED_SESSIONS)}; {index}", url)
    api.session().add(*[(f"订单SO-2026-0042 {message(n)}", "ok") for n in range(5)])
    stack.postgresql.query("VACUUM ANALYZE", url)
    return stack.node(database_url=url, workers=1, profile=BARE)


def query_times(nodes):
    deep = cursor_after(EPOCH + timedelta(hours=5), 0, 0)
    queries = {
        "a page of one user's turns": ("admin/turns", {"user": "user3"}),
        "a page of turns rated down": ("admin/turns", {"rating": "down", "profile": "default"}),
        "a page of sessions, by user and status": ("admin/sessions", {"user": "user3", "status": "archived"}),
        "a page near the far end": ("admin/turns", {"cursor": deep}),
        "turns with a rare term": ("admin/turns", {"q": "SO-2026-0042"}),
        "sessions with a rare term": ("admin/sessions", {"q": "SO-2026-0042"}),
        "turns with a word that nearly all have": ("admin/turns", {"q": "time"}),
        "a user's own search for a common word": ("sessions", {"q": "time"}),
        "a user's own search for a rare term": ("sessions", {"q": "SO-2026-0042"}),
    }
    for name, (path, filters) in queries.items():
        apis = [node.api.admin if path.startswith("admin") else node.api for node in nodes]
        assert all(ok(api.get(path, **filters))["items"] for api in apis)
        samples = [[milliseconds(api.get, path, **filters) for api in apis] for _ in range(SAMPLES)]
        small, large = map(median, zip(*samples, strict=True))
        yield f"{name}, ms", small, large, large / small


def export(node, size):
    """The worker's peak memory."""
    [worker], lines, peak = node.workers(), 0, 0
    for block in node.api.admin.request("GET", "admin/export", stream=True).iter_bytes(2**20):
        lines, peak = lines + block.count(b"\n"), max(peak, megabytes(worker))
    assert lines > size // SESSION_TURNS
    return peak


def chat_during(node, work):
    """What `work` returns, and the turns taken meanwhile on the same worker."""
    path, times = f"/api/v1/{node.api.session().path}/turns", []
    with ThreadPoolExecutor(1) as pool, Line(node.port) as line:
        busy = pool.submit(work)
        while not busy.done() or len(times) < 100:
            times.append(milliseconds(line.post, path, {"message": message(len(times))}))
    return busy.result(), (len(times), median(times), quantiles(times, n=100)[98])


def main():
    with rig() as stack:
        small, large = nodes = [filled_node(stack, size) for size in SIZES]
        rows, chats = list(query_times(nodes)), [("nothing", *chat_during(large, lambda: None)[1])]
        peak, during = chat_during(small, lambda: export(small, SIZES[0]))
        chats.append(("an export of 100,000 turns", *during))
        chats.append(
            (
                "an erasure of 10,000 turns",
                *chat_during(small, lambda: ok(small.api.admin.delete("admin/users/user3")))[1],
            )
        )
        rows.append(("export's peak memory, MB", peak, (larger := export(large, SIZES[1])), larger / peak))
        table("The archive", ["", "100,000 turns", "1,000,000 turns", "ratio"], rows)
        table("Chat on the same worker", ["during", "turns", "median ms", "p99 ms"], chats)


if __name__ == "__main__":
    main()
