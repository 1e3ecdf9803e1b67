"""Background jobs: work on a session that is done after a request has been answered."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    """A job that this worker has taken. A session has at most one of each kind."""

    session_key: int
    session_id: str
    kind: str
    owner: str  # a digest of the user's name; users take turns
    requests: int  # how often the job has been asked for, which shows whether that happened again while it ran
    failures: int  # how many of its steps have failed in a row


@dataclass(frozen=True)
class RunAgain:
    """A step's answer when the job is not finished. It has not failed."""

    after_seconds: float = 0
