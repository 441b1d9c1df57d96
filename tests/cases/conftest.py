import shutil

import pytest

from tests.conftest import Cli
from tests.photos import create_batch_directory, summarize_verdicts


@pytest.fixture(scope="session")
def expected_summary(demo_run, tmp_path_factory):
    """Return the verdict summary for the photos of `create_batch_directory` when no fault is injected."""
    directory = tmp_path_factory.mktemp("expected")
    cli = Cli(shutil.copytree(demo_run[0], directory / "home"))
    cli("submit", create_batch_directory(directory / "night"))
    cli("worker", "--drain", "--jobs", 1)
    return summarize_verdicts(cli.read_verdicts("--batch", "night"))


@pytest.fixture(params=["populated_cli", "postgres_cli"])
def database_cli(request):
    """Return the CLI for a calibrated workspace, on each database."""
    return request.getfixturevalue(request.param)
