"""A private PostgreSQL server on the loopback interface, in a temporary directory. The tests use it too."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PASSWORD = "never-to-be-logged"


def find_postgres_binaries() -> Path | None:
    """Return the directory of the server's programs, which Debian does not put on the PATH."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return Path(initdb).resolve().parent if initdb else None


class PostgresServer:
    def __init__(self, binary_directory: Path, directory: Path, fsync: bool) -> None:
        self.binary_directory = binary_directory
        self.directory = directory
        self.fsync = fsync
        self.user = "nobody" if os.getuid() == 0 else None  # The server refuses to run as root.
        with socket.create_server(("127.0.0.1", 0)) as free_socket:
            self.port = free_socket.getsockname()[1]
        (directory / "password").write_text(PASSWORD)
        if self.user:
            shutil.chown(directory, self.user)
            shutil.chown(directory / "password", self.user)
        authentication = ("-U", "office", "--pwfile=password", "-A", "password")
        self.run("initdb", "-D", "data", *authentication, "-E", "UTF8", "--no-sync", "--no-locale")

    def run(self, program: str, *arguments: str) -> bytes:
        """Run one of PostgreSQL's programs in `self.directory`, and return its stdout."""
        command = [self.binary_directory / program, *arguments]
        return subprocess.run(command, cwd=self.directory, user=self.user, check=True, capture_output=True).stdout

    def start(self) -> None:
        options = f"-p {self.port} -h 127.0.0.1 -k '' -c fsync={self.fsync}"
        self.run("pg_ctl", "start", "-D", "data", "-w", "-l", "log", "-o", options)

    def stop(self) -> None:
        """Stop the server without a checkpoint, as a crash would."""
        self.run("pg_ctl", "stop", "-D", "data", "-w", "-m", "immediate")

    def get_url(self, database_name: str) -> str:
        return f"postgresql://office:{PASSWORD}@127.0.0.1:{self.port}/{database_name}"

    def create_database(self, template: str = "template0") -> str:
        """Create a copy of the database `template` under a random name, and return its URL."""
        database_name = f"casework_{secrets.token_hex(4)}"
        self.run("psql", self.get_url("postgres"), "-c", f"create database {database_name} template {template}")
        return self.get_url(database_name)


@contextmanager
def run_postgres_server(binary_directory: Path, *, fsync: bool = False) -> Iterator[PostgresServer]:
    with tempfile.TemporaryDirectory(prefix="postgres-") as directory:
        server = PostgresServer(binary_directory, Path(directory), fsync)
        server.start()
        try:
            yield server
        finally:
            server.stop()
