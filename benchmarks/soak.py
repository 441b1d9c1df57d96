"""Kill submitters, supervisors and workers at random during a batch, and compare with an undisturbed run.

python -m benchmarks.soak [--matcher DIR] [--gallery DIR] [--photos DIR] [--cases 2000] [--kills 100]
"""

import argparse
import json
import random
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil
from sqlalchemy import func, select

from benchmarks.commands import copy_photos, prepare_workspace, run_command, start_command
from benchmarks.postgres import find_postgres_binaries, run_postgres_server
from demorphctl.api import read_verdicts
from demorphctl.db import schema
from demorphctl.verification.verifier import Verification
from demorphctl.workspace.workspace import Workspace

DRAIN_COMMAND = ("worker", "--drain", "-q")


@dataclass
class SoakResult:
    database: str
    cases: int
    kills: dict[str, int]
    verdicts: int
    duplicate_verdicts: int
    different_verdicts: int
    """Cases whose verdict is missing, or differs in anything but its timestamps, image hashes included."""
    verify_faults: int

    @property
    def passed(self) -> bool:
        return self.verdicts == self.cases and not (
            self.duplicate_verdicts or self.different_verdicts or self.verify_faults
        )


def run_soak_test(
    matcher: Path | None = None,
    gallery: Path | None = None,
    photos: Path | None = None,
    cases: int = 2000,
    kills: int = 100,
    seed: int = 0,
) -> Iterator[SoakResult]:
    """Yield the result on SQLite, and then on a private PostgreSQL server if that is installed."""
    with tempfile.TemporaryDirectory() as temporary_directory, ExitStack() as stack:
        reference_workspace = prepare_workspace(Path(temporary_directory, "reference"), matcher, gallery)
        batch_directory = copy_photos(photos, cases, Path(temporary_directory, "soak"))
        workspaces_by_database = {"sqlite": shutil.copytree(reference_workspace, Path(temporary_directory, "sqlite"))}
        if binary_directory := find_postgres_binaries():
            database = stack.enter_context(run_postgres_server(binary_directory)).create_database()
            workspaces_by_database["postgresql"] = prepare_workspace(
                Path(temporary_directory, "postgresql"), matcher, gallery, database_url=database
            )
        submit_seconds = run_command(reference_workspace, "submit", "-q", batch_directory).seconds
        run_command(reference_workspace, *DRAIN_COMMAND)
        for name, workspace_directory in workspaces_by_database.items():
            kill_counts = run_batch_with_kills(
                workspace_directory, batch_directory, cases, kills, submit_seconds, random.Random(seed)
            )
            verdicts = read_comparable_verdicts(workspace_directory)
            with Workspace.open(workspace_directory) as workspace:
                fault_count = sum(1 for _ in Verification(workspace).faults())
            by_case = dict(verdicts)
            different_verdicts = sum(
                by_case.get(case) != verdict for case, verdict in read_comparable_verdicts(reference_workspace)
            )
            yield SoakResult(
                name,
                cases,
                dict(kill_counts),
                len(verdicts),
                len(verdicts) - len(by_case),
                different_verdicts,
                fault_count,
            )


def read_comparable_verdicts(workspace_directory: Path) -> list[tuple[str, str]]:
    with Workspace.open(workspace_directory) as workspace:
        verdicts = (verdict for verdict in read_verdicts(workspace, history=True) if verdict.batch == "soak")
        return [
            (verdict.case_id, verdict.model_dump_json(exclude={"submitted_at", "decided_at"})) for verdict in verdicts
        ]


def run_batch_with_kills(
    workspace_directory: Path, batch_directory: Path, cases: int, kills: int, submit_seconds: float, rng: random.Random
) -> Counter[str]:
    """Run the batch with `kills` SIGKILLs: a fifth for submitters, and the rest spread over its progress."""
    kill_counts = Counter[str]()
    while kill_counts.total() < kills // 5:
        with start_command(workspace_directory, "submit", "-q", batch_directory) as submitter:
            time.sleep(rng.uniform(0.1, 1) * submit_seconds)
            submitter.kill()
        if submitter.returncode < 0:
            kill_counts["submitter"] += 1
    run_command(workspace_directory, "submit", "-q", batch_directory)

    waiting_count_query = select(func.count(schema.cases.c.waiting_since))
    supervisor = start_command(workspace_directory, *DRAIN_COMMAND)
    with Workspace.open(workspace_directory) as workspace:
        while (remaining_kills := kills - kill_counts.total()) and supervisor.poll() is None:
            with workspace.read_transaction() as connection:
                is_due = (connection.scalar(waiting_count_query) or 0) <= cases * (remaining_kills + 1) / (
                    kills - kills // 5 + 2
                )
            time.sleep(rng.uniform(0, 0.05))
            if not is_due:
                continue
            with suppress(psutil.NoSuchProcess):
                workers = [
                    child
                    for child in psutil.Process(supervisor.pid).children()
                    if child.status() != psutil.STATUS_ZOMBIE
                ]
                if workers and rng.random() < 0.6:
                    rng.choice(workers).kill()
                    kill_counts["worker"] += 1
                elif workers:
                    supervisor.kill()
                    supervisor.wait()
                    kill_counts["supervisor"] += 1
                    supervisor = start_command(workspace_directory, *DRAIN_COMMAND)
    if supervisor.wait():
        raise RuntimeError(f"The last supervisor exited with code {supervisor.returncode}")
    return kill_counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("matcher", "gallery", "photos"):
        parser.add_argument(f"--{name}", type=Path, metavar="DIR")
    for name, default in (("cases", 2000), ("kills", 100), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    passed = True
    for result in run_soak_test(**vars(parser.parse_args())):
        print(json.dumps(asdict(result)), flush=True)
        passed &= result.passed
    raise SystemExit(not passed)
