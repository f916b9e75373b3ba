"""The folder of files and batches: one SQLite database, beside the files' contents.

Contents reach the disk before the row that names them, and a line's result is committed together
with its batch's counts. So a process may die at any point. Servers on one host may share a folder,
as an old and a new one do during a reload.
"""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import msgspec

from selfright.protocol.errors import ConfigError
from selfright.server.batches.objects import Batch, File

FORMAT_VERSION = 1
_SCHEMA = (
    # Deleting a file makes it expire. `bytes` is null once no batch reads it and its contents go.
    "CREATE TABLE files (number INTEGER PRIMARY KEY, id TEXT UNIQUE, owner TEXT, purpose TEXT,"
    " bytes INTEGER, expires_at INTEGER, object BLOB)",
    # `expires_at` is null until the batch ends. `bytes` are those of its results.
    "CREATE TABLE batches (number INTEGER PRIMARY KEY, id TEXT UNIQUE, owner TEXT,"
    " input_file_id TEXT, output_seconds INTEGER, bytes INTEGER, expires_at INTEGER, object BLOB)",
    "CREATE INDEX unfinished ON batches (expires_at)",
    "CREATE TABLE results (batch TEXT, line INTEGER, failed INTEGER, row BLOB,"
    " PRIMARY KEY (batch, line))",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_RECORD_BYTES = 16 * 1024  # charged for each file and batch, which bounds their number too
_BUSY_SECONDS = 30
_LINGER_SECONDS = 3600
_FILE_ID = re.compile(r"file-[0-9a-f]{32}")


@dataclass(frozen=True)
class Job:
    """A batch that has not ended."""

    batch: Batch
    owner: str
    output_seconds: int  # for which its output and error files are to be kept


@dataclass(frozen=True)
class Result:
    line: int  # its index among the input's requests
    row: bytes
    failed: bool
    usage: dict[str, Any] | None = None


class Store:
    """Every method blocks, and is safe on any thread. An owner sees only its own objects."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder).absolute()
        self._lock = threading.RLock()
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self.folder / "files").mkdir(mode=0o700, exist_ok=True)
            self._runner_lock = open(self.folder / "runner.lock", "ab")  # noqa: SIM115
            database = self.folder / "batches.sqlite"
            database.touch(mode=0o600)
            self._db = sqlite3.connect(
                database, _BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            self._create_tables()
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(
                f"--batch-dir {folder} cannot be used: {error}. Name a folder on a local disk "
                "that this user may write."
            ) from None

    def claim_jobs(self) -> bool:
        """Whether this process runs the batches. Once it does, it does until `release_jobs`."""
        try:
            fcntl.flock(self._runner_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def release_jobs(self) -> None:
        """For good. After a reload, the process may outlive its server."""
        self._runner_lock.close()

    def bytes_used(self, owner: str) -> int:
        total = "SELECT total(bytes + ?) FROM {} WHERE owner = ?"
        rows = (self._rows(total.format(t), _RECORD_BYTES, owner) for t in ("files", "batches"))
        return int(sum(row[0][0] for row in rows))

    def path(self, file_id: str) -> Path:
        return self.folder / "files" / file_id

    def add_upload(self, owner: str, file: File, contents: IO[bytes]) -> None:
        with self._writing(file.id) as target:
            shutil.copyfileobj(contents, target)
        with self._transaction():
            self._add_file(owner, file)

    def file(self, owner: str, file_id: str) -> File | None:
        found = self._visible("files", owner, "id = ?", file_id)
        return msgspec.json.decode(found[0], type=File) if found else None

    def delete_file(self, owner: str, file_id: str) -> None:
        with self._transaction():
            statement = "UPDATE files SET expires_at = ? WHERE owner = ? AND id = ?"
            self._rows(statement, int(time.time()), owner, file_id)
        self._remove_expired()

    def add_batch(self, job: Job) -> bool:
        """False if its owner has no such input file."""
        batch = job.batch
        with self._transaction():
            if self.file(job.owner, batch.input_file_id) is None:
                return False
            values = (batch.id, job.owner, batch.input_file_id, job.output_seconds, _encode(batch))
            self._rows("INSERT INTO batches VALUES (NULL, ?, ?, ?, ?, 0, NULL, ?)", *values)
        return True

    def batch(self, owner: str, batch_id: str) -> Batch | None:
        found = self._visible("batches", owner, "id = ?", batch_id)
        return _decode_batch(found[0]) if found else None

    def page(
        self, table: str, owner: str, after: str, count: int, newest_first: bool, purpose: str = ""
    ) -> list[bytes] | None:
        """Encoded objects that follow the one with the id `after`; None if there is no such one."""
        conditions, values = ["1"], []
        if after:
            cursor = self._rows(
                f"SELECT number FROM {table} WHERE owner = ? AND id = ?", owner, after
            )
            if not cursor:
                return None
            conditions.append("number < ?" if newest_first else "number > ?")
            values.append(cursor[0][0])
        if purpose:
            conditions.append("purpose = ?")
            values.append(purpose)
        order = f" ORDER BY number {'DESC' if newest_first else 'ASC'} LIMIT {count}"
        return self._visible(table, owner, " AND ".join(conditions) + order, *values)

    def jobs(self) -> list[Job]:
        """Of all owners, oldest first."""
        query = "SELECT object, owner, output_seconds FROM batches WHERE expires_at IS NULL"
        rows = self._rows(f"{query} ORDER BY number")
        return [Job(_decode_batch(batch), owner, seconds) for batch, owner, seconds in rows]

    def begin(self, checked: Batch, total: int) -> None:
        with self._changing(checked.id) as batch:
            batch.model, batch.request_counts.total = checked.model, total
            if batch.status == "validating":
                batch.enter("in_progress")

    def cancel(self, batch_id: str) -> Batch:
        with self._changing(batch_id) as batch:
            if batch.status in ("validating", "in_progress"):
                batch.enter("cancelling")
        return batch

    def answered_lines(self, batch_id: str) -> set[int]:
        return {
            line for (line,) in self._rows("SELECT line FROM results WHERE batch = ?", batch_id)
        }

    def add_results(self, batch_id: str, results: list[Result]) -> None:
        """A line keeps its first result. A power cut may lose the latest, whose lines run again."""
        with self._changing(batch_id, durable=False) as batch:
            for result in results if not batch.has_ended else ():
                values = (batch_id, result.line, result.failed, result.row)
                added = self._db.execute(
                    "INSERT OR IGNORE INTO results VALUES (?, ?, ?, ?)", values
                )
                if added.rowcount:
                    batch.request_counts.failed += result.failed
                    batch.request_counts.completed += not result.failed
                    batch.usage.add(result.usage or {})
                    size = len(result.row)
                    self._rows("UPDATE batches SET bytes = bytes + ? WHERE id = ?", size, batch_id)

    def write_results(self, batch_id: str, failed: bool, file_id: str) -> int:
        """Writes those rows in the input's order, as a file's contents. Returns their size."""
        query = (
            "SELECT line, row FROM results WHERE batch = ? AND failed = ? AND line > ? "
            "ORDER BY line LIMIT 1"
        )
        with self._writing(file_id) as target:
            line = -1
            while rows := self._rows(query, batch_id, failed, line):  # others get their turns
                [(line, row)] = rows
                target.write(row)
            return target.tell()

    @contextmanager
    def ending(self, job: Job, files: list[File], kept_seconds: int) -> Iterator[Batch]:
        """Yields the batch for its last change, which is committed together with its files."""
        with self._changing(job.batch.id) as batch:
            yield batch
            for file in files:
                self._add_file(job.owner, file)
            self._rows("DELETE FROM results WHERE batch = ?", batch.id)
            expires_at = int(time.time()) + kept_seconds
            self._rows(
                "UPDATE batches SET bytes = 0, expires_at = ? WHERE id = ?", expires_at, batch.id
            )
        self._remove_expired()

    def sweep(self) -> None:
        """Removes what has expired, and contents that a killed process left without a row."""
        self._remove_expired()
        known = {file_id for (file_id,) in self._rows("SELECT id FROM files")}
        for path in (self.folder / "files").iterdir():
            if _FILE_ID.fullmatch(path.name) and path.name not in known:
                with suppress(FileNotFoundError):
                    if path.stat().st_mtime < time.time() - _LINGER_SECONDS:
                        path.unlink()

    def _remove_expired(self) -> None:
        unused = (
            "SELECT id FROM files WHERE expires_at <= ? AND bytes IS NOT NULL AND id NOT IN "
            "(SELECT input_file_id FROM batches WHERE expires_at IS NULL)"
        )
        now = int(time.time())
        with self._transaction():
            for (file_id,) in self._rows(unused, now):
                self.path(file_id).unlink(missing_ok=True)
                self._rows("UPDATE files SET bytes = NULL WHERE id = ?", file_id)
            # A client that deletes what it lists asks for the page after a deleted file.
            long_ago = now - _LINGER_SECONDS
            self._rows("DELETE FROM files WHERE bytes IS NULL AND expires_at <= ?", long_ago)
            self._rows("DELETE FROM batches WHERE expires_at <= ?", now)

    def _create_tables(self) -> None:
        [(version,)] = self._rows("PRAGMA user_version")
        if version > FORMAT_VERSION:
            raise ConfigError(
                f"--batch-dir {self.folder} is in format {version}, and this Selfright reads "
                f"format {FORMAT_VERSION}. Upgrade it, or name another folder."
            )
        self._rows("PRAGMA auto_vacuum = FULL")
        self._rows("PRAGMA journal_mode = WAL")
        with self._transaction():
            if self._rows("PRAGMA user_version") == [(0,)]:
                for statement in _SCHEMA:
                    self._rows(statement)

    def _add_file(self, owner: str, file: File) -> None:
        values = (file.id, owner, file.purpose, file.bytes, file.expires_at, _encode(file))
        self._rows("INSERT INTO files VALUES (NULL, ?, ?, ?, ?, ?, ?)", *values)

    def _visible(self, table: str, owner: str, condition: str, *values: object) -> list[bytes]:
        query = f"SELECT object FROM {table} WHERE owner = ? AND coalesce(expires_at > ?, 1) AND "
        return [data for (data,) in self._rows(query + condition, owner, time.time(), *values)]

    def _rows(self, statement: str, *values: object) -> list[Any]:
        with self._lock:
            return self._db.execute(statement, values).fetchall()

    @contextmanager
    def _changing(self, batch_id: str, durable: bool = True) -> Iterator[Batch]:
        with self._transaction(durable):
            [(data,)] = self._rows("SELECT object FROM batches WHERE id = ?", batch_id)
            batch = _decode_batch(data)
            yield batch
            self._rows("UPDATE batches SET object = ? WHERE id = ?", _encode(batch), batch_id)

    @contextmanager
    def _transaction(self, durable: bool = True) -> Iterator[None]:
        with self._lock, self._db:
            self._rows(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._rows("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _writing(self, file_id: str) -> Iterator[IO[bytes]]:
        path = self.path(file_id)
        try:
            with open(path, "wb") as target:
                yield target
                target.flush()
                os.fsync(target.fileno())
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


_encode = msgspec.json.encode
_decode_batch = msgspec.json.Decoder(Batch).decode
