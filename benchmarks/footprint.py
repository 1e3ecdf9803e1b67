"""A worker's memory over 50,000 turns, and the bytes that a turn takes in PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor

from benchmarks.rig import BARE, Line, megabytes, rig, table
from benchmarks.text import message

CLIENTS = 4
TOTAL_BYTES = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
TEXT_BYTES = "SELECT sum(octet_length(message) + octet_length(reply)) FROM turns"


def talk(node, sessions, turns_each):
    def one(number):
        with Line(node.port, f"user{number}") as line:
            path = f"/api/v1/sessions/{line.post('/api/v1/sessions', {})['id']}/turns"
            for turn in range(turns_each):
                line.post(path, {"message": message(f"{number} {turn}")})

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(one, sessions))


def bytes_per_turn(stack, url, turns):
    stack.postgresql.query("VACUUM", url)
    total, text = (int(stack.postgresql.query(query, url)[0][0]) for query in (TOTAL_BYTES, TEXT_BYTES))
    return round(total / turns), total / text


def main():
    with rig() as stack:
        node, url = stack.node(workers=1, profile=BARE), stack.base["database_url"]
        [worker] = node.workers()
        memory = [megabytes(worker)]
        talk(node, range(50), 100)
        memory.append(megabytes(worker))
        talk(node, range(50, 100), 100)
        sizes = [("100 sessions of 100 turns", *bytes_per_turn(stack, url, 10_000))]
        talk(node, range(100, 500), 100)
        memory.append(megabytes(worker))
        table(
            "Worker memory, MB",
            ["idle", "turn 5,000", "turn 50,000", "growth"],
            [[*map(round, memory), memory[2] / memory[1]]],
        )
        talk(stack.node(profile=BARE, database_url=(url := stack.postgresql.new_database())), [0], 10_000)
        sizes.append(("1 session of 10,000 turns", *bytes_per_turn(stack, url, 10_000)))
        table("PostgreSQL, with indexes", ["", "bytes per turn", "× the text"], sizes)


if __name__ == "__main__":
    main()
