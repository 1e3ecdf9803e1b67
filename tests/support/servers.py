"""Real servers on free loopback ports, each a child process that can be stopped, frozen and killed."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psycopg
import redis


class Missing(Exception):
    """A program is not installed."""


def program(name, *folders):
    if found := shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *map(str, folders)])):
        return found
    raise Missing(f"{name} is not installed")


def free_port():
    """Below the range that outgoing connections use, so that it is still free after a restart."""
    while True:
        port = 10_000 + int.from_bytes(os.urandom(2)) % 10_000
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def eventually(condition, seconds=30, ignoring=()):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while True:
        with suppress(*ignoring):
            if value := condition():
                return value
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not true after {seconds} s: {condition.__code__}")
        time.sleep(0.02)


def child_processes(process):
    return [*map(int, subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True, text=True).stdout.split())]


class Server:
    process = None
    stop_signal = signal.SIGKILL

    def __init__(self):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="chatsvc-test-"))

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def launch(self, *command, **options):
        with (self.folder / "log").open("ab") as log:
            options = {"stdout": log, "stderr": log, "stdin": subprocess.DEVNULL, "cwd": self.folder} | options
            self.process = subprocess.Popen([*map(str, command)], start_new_session=True, **options)

    def wait_until(self, ready, ignoring, seconds=60):
        def check():
            assert self.process.poll() is None, f"the server exited:\n{self.log}"
            return ready()

        eventually(check, seconds, ignoring)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.send_signal(self.stop_signal)
            self.process.wait()


class Redis(Server):
    def __init__(self, *options):
        self._command = [*self._program(), *options]
        super().__init__()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, socket_timeout=5, protocol=2)

    def _program(self):
        return program("redis-server"), "--bind", "127.0.0.1", "--save", ""

    def start(self):
        """From the last snapshot that SAVE made, if any."""
        self.launch(*self._command, "--port", self.port)
        self.wait_until(self.client.ping, [redis.ConnectionError])

    def stop(self):
        self.client.close()
        super().stop()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)


class FakeRedis(Redis):
    """For a machine with no `redis-server`. It cannot save a snapshot or join a cluster."""

    def _program(self):
        serve = "fakeredis.TcpFakeServer(('127.0.0.1', int(sys.argv[-1]))).serve_forever()"
        return sys.executable, "-c", f"import fakeredis, sys; {serve}"


def _postgresql_programs():
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    return Path(program("initdb", *installed)).resolve().parent


def has_postgresql():
    with suppress(Missing):
        return bool(_postgresql_programs())
    return False


class PostgreSQL(Server):
    stop_signal = signal.SIGQUIT  # as a crash would, so that the next start has to recover

    def __init__(self, **settings):
        self._bin = _postgresql_programs()
        super().__init__()
        self._settings = {"listen_addresses": "127.0.0.1", "unix_socket_directories": "", "port": self.port} | settings
        self._databases, self._has_spare = 0, False
        # PostgreSQL refuses to run as root.
        self._as = {"user": "nobody", "extra_groups": []} if os.getuid() == 0 else {}
        if self._as:
            shutil.chown(self.folder, "nobody")
        initdb = [self._bin / "initdb", "-D", "data", "-U", "chatsvc", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"]
        subprocess.run(initdb, cwd=self.folder, check=True, capture_output=True, **self._as)

    def start(self):
        options = [f"--{name}={value}" for name, value in self._settings.items()]
        self.launch(self._bin / "postgres", "-D", "data", *options, **self._as)
        self.wait_until(lambda: self.query("SELECT 1"), [psycopg.OperationalError])

    def copy(self, other):
        """Replaces this server's data with that of a running one."""
        shutil.rmtree(self.folder / "data")
        command = [self._bin / "pg_basebackup", "-D", "data", "-d", other.url(), "--checkpoint=fast", "--no-sync"]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True, **self._as)

    def follow(self, primary):
        """From its next start, it is that server's standby."""
        self._settings["primary_conninfo"] = primary.url()
        (signal_file := self.folder / "data/standby.signal").touch()
        signal_file.chmod(0o666)

    @contextmanager
    def frozen(self):
        os.kill(self.process.pid, signal.SIGSTOP)  # first, so that no child comes or goes
        processes = [self.process.pid, *child_processes(self.process)]
        try:
            for pid in processes:
                os.kill(pid, signal.SIGSTOP)
            yield
        finally:
            for pid in processes:
                os.kill(pid, signal.SIGCONT)

    def program(self, name):
        """A program of the same version as the server."""
        return self._bin / name

    def url(self, database="postgres"):
        return f"postgresql://chatsvc@127.0.0.1:{self.port}/{database}"

    def query(self, statement, url=None):
        with psycopg.connect(url or self.url(), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def new_database(self):
        self._databases += 1
        name = f"db{self._databases}"
        self.query(f"ALTER DATABASE spare RENAME TO {name}" if self._has_spare else f"CREATE DATABASE {name}")
        self._has_spare = False
        return self.url(name)

    def is_unused(self, url):
        """Whether it is a database of this server's that has no table, no setting and no connection."""
        tables = "SELECT 1 FROM pg_tables WHERE schemaname NOT IN ('pg_catalog', 'information_schema')"
        others = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND pid != pg_backend_pid()"
        settings = (
            "SELECT 1 FROM pg_db_role_setting JOIN pg_database ON oid = setdatabase AND datname = current_database()"
        )
        uses = f"{tables} UNION {others} UNION {settings}"
        return bool(re.fullmatch(self.url(r"db\d+"), url)) and not self.query(uses, url)

    def replace(self, url, original_url):
        """Makes an unused database a copy of another. The empty one is kept, as renaming is quicker than creating."""
        name, original = (it.rpartition("/")[2] for it in (url, original_url))
        self.query(f"DROP DATABASE {name}" if self._has_spare else f"ALTER DATABASE {name} RENAME TO spare")
        self._has_spare = True
        self.query(f"CREATE DATABASE {name} TEMPLATE {original}")


class ReplicatedPostgreSQL:
    """A primary and a standby that streams from it."""

    def __enter__(self):
        settings = {"wal_keep_size": "1GB", "wal_retrieve_retry_interval": "100ms"}
        self.primary, self.standby = PostgreSQL(**settings), PostgreSQL(**settings)
        with ExitStack() as cleanup:
            cleanup.enter_context(self.primary)
            self.standby.copy(self.primary)
            self.standby.follow(self.primary)
            cleanup.enter_context(self.standby)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def url(self):
        """It names both."""
        hosts = "&".join(f"host=127.0.0.1:{it.port}" for it in (self.primary, self.standby))
        return f"postgresql://chatsvc@/postgres?{hosts}"

    def fail_over(self):
        """The standby is promoted once it has every commit, and the old primary comes back as a reader."""
        eventually(lambda: self.primary.query("SELECT 1 FROM pg_stat_replication WHERE state = 'streaming'"), 60)
        self.primary.process.send_signal(signal.SIGINT)
        self.primary.process.wait()
        self.promote()
        self.standby.follow(self.primary)
        self.standby.start()

    def promote(self):
        assert self.standby.query("SELECT pg_promote()") == [(True,)]
        self.primary, self.standby = self.standby, self.primary


class PgBouncer(Server):
    """A pooler in transaction mode, with few enough server connections that clients must share them."""

    def __init__(self, postgresql, server_connections):
        self._program, self.postgresql = program("pgbouncer", "/usr/sbin"), postgresql
        self._server_connections = server_connections
        super().__init__()

    def start(self):
        (self.folder / "users").write_text('"chatsvc" ""\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.postgresql.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\npool_mode = transaction\nserver_round_robin = 1\n"
            "server_login_retry = 1\n"
            f"default_pool_size = {self._server_connections}\n"
        )
        self.folder.chmod(0o755)
        as_nobody = ["-u", "nobody"] if os.getuid() == 0 else []  # it refuses to run as root
        self.launch(self._program, *as_nobody, "pgbouncer.ini")
        self.wait_until(
            lambda: self.postgresql.query("SELECT 1", self.url(self.postgresql.url())), [psycopg.OperationalError]
        )

    def url(self, direct_url):
        return direct_url.replace(f":{self.postgresql.port}/", f":{self.port}/")


class Nginx(Server):
    stop_signal = signal.SIGTERM

    def __init__(self, location):
        self.program, self.location = program("nginx", "/usr/sbin"), location
        super().__init__()

    def start(self):
        folders = "".join(f"{it}_temp_path {it};" for it in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        server = f"server {{ listen 127.0.0.1:{self.port}; {self.location} }}"
        main = "daemon off; master_process off; pid pid; events {}"
        (self.folder / "nginx.conf").write_text(f"{main} http {{ access_log off; {folders} {server} }}")
        self.launch(self.program, "-p", self.folder, "-c", "nginx.conf", "-e", "stderr")
        self.url = f"http://127.0.0.1:{self.port}"
        self.wait_until(lambda: not socket.create_connection(("127.0.0.1", self.port)).close(), [ConnectionError])
