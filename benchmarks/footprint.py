"""A worker's memory over 50,000 turns, and the bytes that a turn takes in PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor

from benchmarks.rig import Line, megabytes, rig, table
from benchmarks.workload import MESSAGES

CLIENTS, STAGES, SESSIONS_A_STAGE, TURNS_A_SESSION = 4, 5, 100, 100
# The cache of indexes grows to its limit by design. This one is full after the first stage.
RECALL_CACHE_BYTES = 4 * 2**20
TOTAL_BYTES = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
TEXT_BYTES = "SELECT sum(octet_length(message) + octet_length(reply)) FROM turns"


def talk(node, sessions, turns_each):
    def one(number):
        with Line(node.port, f"user{number}") as line:
            path = f"/api/v1/sessions/{line.post('/api/v1/sessions', {})['id']}/turns"
            for turn in range(turns_each):
                line.post(path, {"message": MESSAGES[(number * turns_each + turn) % len(MESSAGES)]})

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(one, sessions))


def bytes_per_turn(stack, url, turns):
    stack.postgresql.query("VACUUM", url)
    total, text = (int(stack.postgresql.query(query, url)[0][0]) for query in (TOTAL_BYTES, TEXT_BYTES))
    return round(total / turns), total / text


def main():
    with rig() as stack:
        node = stack.node(workers=1, limits={"recall_cache_bytes": RECALL_CACHE_BYTES})
        [worker] = node.workers()
        memory = {0: round(megabytes(worker))}
        for stage in range(1, STAGES + 1):
            talk(node, range((stage - 1) * SESSIONS_A_STAGE, stage * SESSIONS_A_STAGE), TURNS_A_SESSION)
            memory[stage * SESSIONS_A_STAGE * TURNS_A_SESSION] = round(megabytes(worker))
        table("The worker's memory", ["turns", *memory], [["MB", *memory.values()]])
        sizes = bytes_per_turn(stack, stack.base["database_url"], max(memory))
        table("PostgreSQL, with indexes", ["bytes per turn", "× the text"], [sizes])


if __name__ == "__main__":
    main()
