"""Golden tests pin what is stored on disk. Never update an expected value: add a migration instead."""

import shutil
from pathlib import Path

import pytest

from demorphctl import api

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def stored_workspace(cli):
    """An open copy of the workspace that release 0.2.0 stored. The `cli` fixture runs commands on it."""
    shutil.unpack_archive(FIXTURES / "workspace-0.2.0.zip", cli.home)
    with api.Workspace.open(cli.home, jobs=1, operator="operator") as workspace:
        yield workspace
