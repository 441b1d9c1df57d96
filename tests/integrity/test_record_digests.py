"""Record digests on an in-memory database, without a workspace."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from sqlalchemy import create_engine

from demorphctl.db.schema import holds, metadata, verdicts
from demorphctl.errors import IntegrityError
from demorphctl.integrity.record_digests import (
    compute_record_digest,
    delete_rows,
    find_missing_records,
    log_records,
    read_verified_rows,
    upsert_rows,
    verify_record_digest,
)
from demorphctl.integrity.record_specs import RECORD_SPECS

WORKSPACE = SimpleNamespace(operator="operator")
HOLD = {"id": "h1", "case_id": "c1", "subject": None, "reason": "An appeal", "operator": "Ann", "time": "2027"}


@pytest.fixture
def connection():
    engine = create_engine("sqlite://")
    with engine.begin() as connection:
        metadata.create_all(connection)
        yield connection
    engine.dispose()


def test_digest_ignores_field_order():
    assert compute_record_digest(holds, dict(reversed(HOLD.items()))) == compute_record_digest(holds, HOLD)


def test_added_field_changes_the_digest_only_when_it_is_set(monkeypatch):
    original_digest = compute_record_digest(holds, HOLD)
    monkeypatch.setitem(RECORD_SPECS, holds, replace(RECORD_SPECS[holds], added_fields=(("court",), ("expires",))))
    assert compute_record_digest(holds, HOLD | {"court": None, "expires": None}) == original_digest
    digests = {
        original_digest,
        compute_record_digest(holds, HOLD | {"court": "x", "expires": None}),
        compute_record_digest(holds, HOLD | {"court": None, "expires": "x"}),
    }
    assert len(digests) == 3


def test_altered_row_raises_an_integrity_error(connection):
    upsert_rows(WORKSPACE, connection, "held", holds, [HOLD])
    assert read_verified_rows(connection, holds) == [HOLD]
    connection.execute(holds.update().values(reason="altered"))
    with pytest.raises(IntegrityError, match="Row h1 of holds has been altered"):
        read_verified_rows(connection, holds)


def test_only_the_latest_logged_digest_is_valid(connection):
    original = {"case_id": "c1", "run": 1, "record": "original"}
    redacted = original | {"record": "redacted"}
    log_records(WORKSPACE, connection, "decided", verdicts, [original])
    log_records(WORKSPACE, connection, "redacted", verdicts, [redacted])
    verify_record_digest(connection, verdicts, redacted)
    with pytest.raises(IntegrityError, match="Verdict 1 of case c1 has been altered"):
        verify_record_digest(connection, verdicts, original)


def test_record_is_missing_only_if_its_deletion_was_not_logged(connection):
    upsert_rows(WORKSPACE, connection, "held", holds, [HOLD, HOLD | {"id": "h2"}, HOLD | {"id": "h3"}])
    assert delete_rows(WORKSPACE, connection, "released", holds, holds.c.id == "h1") == 1
    connection.execute(holds.delete().where(holds.c.id == "h2"))
    assert list(find_missing_records(connection, holds)) == ["h2"]
