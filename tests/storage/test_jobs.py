from concurrent.futures import ThreadPoolExecutor

import pytest


def queue_with(stack, sessions):
    api = stack.start()
    stores = stack.service.stores
    for _ in range(sessions):
        stores.database.execute_batch([stores.jobs.enqueue(stores.sessions.get(api.session().id), "test")])
    return stores.jobs


@pytest.mark.slow
def test_workers_that_share_one_users_jobs_do_not_deadlock(full):
    def work(_):
        taken = set()
        for _ in range(300):
            if found := queue.take(["test"]):
                job, _ = found
                taken.add(job.session_id)
                queue.release(job, 0)
        return taken

    queue = queue_with(full, sessions=6)
    with ThreadPoolExecutor(4) as pool:
        assert len(set().union(*pool.map(work, range(4)))) > 1


def test_a_job_that_keeps_killing_its_worker_is_dropped(lite, model):
    chat = lite.start(profile={"max_turns": 4}).session().add(*[("q", "a")] * 8)
    lite.sql(
        "INSERT INTO jobs (session_key, kind, owner, run_at, failures) SELECT key, 'summary', 'x', 0, 20 FROM sessions"
    )
    chat.say("hi")
    lite.settle()
    assert (lite.sql("SELECT kind FROM jobs"), model.summary_requests) == ([], [])


def test_a_long_backlog_is_not_rewritten_at_each_step_and_still_lets_others_by(stack):
    stack.clock.set("2026-01-01T00:00:00Z")
    queue = queue_with(stack, sessions=210)

    def step():
        stack.clock.advance(seconds=1)
        job, _ = queue.take(["test"])
        queue.release(job, None)
        return job.session_id.partition("_")[0], stack.sql("SELECT DISTINCT run_at FROM jobs")

    assert step() == step() == step()
    stores, api = stack.service.stores, stack.start().signed_in("bob")
    stores.database.execute_batch([queue.enqueue(stores.sessions.get(api.session().id), "test")])
    stack.clock.advance(seconds=10)
    assert [step()[0], step()[0]] == ["alice", "bob"]
