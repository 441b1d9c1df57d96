"""Stored JSON: verdicts, calibrations, erasure journals and model manifests."""

import json
import shutil

import pytest
from sqlalchemy import select

from demorphctl import api
from demorphctl.calibration.store import Calibration
from demorphctl.db import schema
from demorphctl.erasure.journal import ErasureJournal, write_journal
from demorphctl.erasure.redaction import SUBJECT_ID_KEYS
from demorphctl.models.manifest import BUNDLED_MODELS_DIRECTORY, load_model, write_manifest

MANIFEST_HASHES = {
    "blending": "f1aa3e73d192722169c3380a0e8377f33384992d19e15315af7c9b637bf011c2",
    "combiner": "895d529f1bfdd9f6ceb254ab18a5c198f4a0fbf77836bd1ef6766f90269a5eef",
    "compact-differential": "f76104a4042ac7964b6bbf2e50e2db89bb4ae50820c26e355ed9e04b6a11adc6",
    "compact-reference-free": "29b6dfdcff4fa3e1124c11d2c615013b7b3daccd560a394404254630b5208d57",
    "mesh": "3c99f7671123ef11cbf08bcd758d2b7d38f7e13e8b355ab33d0259e76540d77c",
    "mixture": "8b455e5bf6de36e291a6d7f83fc6d26080cfacf3b502f27684b3ea902f8f99e8",
    "mtcnn": "1ddbb213c362b75b30bc1f080dffa6a90170997d616e97d103b4d2977c30c965",
    "second-matcher": "e186f7c14f66459569e3f9a54b3942c7c300178a9781c56fdea6933d5446feb8",
    "texture": "08e8c66c2f03e2048b9f58e92b8f5ac75a1dd5fa097e967c3cc6291e0365577b",
    "variation": "589700f54cdeb903a73f4b10aa0abf4afcce935a0b6df79e50a80e3059b8d322",
}


def test_verdicts_serialize_as_stored(stored_workspace):
    with stored_workspace.read_transaction() as connection:
        records = connection.scalars(select(schema.verdicts.c.record)).all()
    assert len(records) == 3
    assert [api.Verdict.model_validate_json(record).model_dump_json() for record in records] == records


def test_calibration_serializes_as_stored(stored_workspace):
    with stored_workspace.read_transaction() as connection:
        record = connection.scalar(select(schema.calibrations.c.record))
    assert Calibration.model_validate_json(record).model_dump_json() == record


def test_erasure_redacts_keys_that_verdicts_have():
    assert set(SUBJECT_ID_KEYS) == {"subject", "applicant", "matched", "live_subject", "gallery_copies"}
    json_schema = api.Verdict.model_json_schema()
    assert {"applicant", "matched", "live_subject", "gallery_copies", "portraits", "images"} <= set(
        json_schema["properties"]
    )
    assert sum("subject" in model.get("properties", {}) for model in json_schema["$defs"].values()) == 3


def test_erasure_journal_file(stored_workspace):
    with write_journal(
        stored_workspace, ErasureJournal(cases=["c1"], subjects=["S010"], portraits=["p1"], bona_fide=True)
    ):
        (path,) = stored_workspace.home.glob("scrub-due-*")
        assert path.read_bytes() == b'{"cases":["c1"],"subjects":["S010"],"portraits":["p1"],"bona_fide":true}'


@pytest.mark.parametrize("name", MANIFEST_HASHES)
def test_bundled_manifest_hash(name):
    """A changed hash makes every workspace extract its templates or calibrate again."""
    assert load_model(BUNDLED_MODELS_DIRECTORY / name).sha256 == MANIFEST_HASHES[name]


@pytest.mark.parametrize("name", ["mesh", "mixture", "compact-differential"])
def test_manifest_is_written_with_the_same_bytes(name, tmp_path):
    model_directory = shutil.copytree(BUNDLED_MODELS_DIRECTORY / name, tmp_path / name)
    assert write_manifest(model_directory, load_model(model_directory).manifest).sha256 == MANIFEST_HASHES[name]


def test_new_workspace_binds_the_stored_matcher_manifest(tmp_path):
    with api.create_workspace(tmp_path / "workspace", "dlib") as workspace, workspace.read_transaction() as connection:
        bindings = json.loads(connection.scalar(select(schema.state.c.models)))
        logged_digest = connection.scalar(select(schema.audit.c.digest).where(schema.audit.c.target == "models"))
    assert bindings == {
        "matcher": ["dlib-096b7e84", "096b7e84a49480c3c8fbbd06b8d3c2cedb9a872100e619015302886d7c4d2112"]
    }
    assert logged_digest == "a6dbb04ff7b0e9c0db3286d06e0907f7ca7be2fbcd21d5e7d830dee134e6a499"
