"""`gallery audit`, on the sample's gallery with injected anomalies."""

import json
from itertools import product

import numpy as np
import pytest
from PIL import Image

from demorphctl import api
from demorphctl.db.ids import derive_id
from demorphctl.files import hash_file
from demorphctl.gallery.quality.checker import compute_split_similarity
from demorphctl.search.normalization import SIMILARITY_COLUMNS, compute_similarity
from demorphctl.verification.rerun import rerun_cases
from tests import sample
from tests.conftest import SAMPLE_DIRECTORY
from tests.photos import APPLICANT_ID, HIDDEN_ID, MORPH_PATH, copy_photo, parse_csv_rows, write_csv_file

LIVE_DIRECTORY = SAMPLE_DIRECTORY / "live"
MAX_FALSE_MORPH_COUNT = len(sample.SUBJECT_IDS) // 4
"""The sample's subjects are composite faces, so a correct detector still classifies a few of them as morphs."""


@pytest.fixture
def workspace_with_anomalies(workspace, tmp_path):
    rows = [(LIVE_DIRECTORY / "S001.jpg", "X-double"), (LIVE_DIRECTORY / "S043.jpg", "S020"), (MORPH_PATH, "A-morph")]
    api.enrol(workspace, [write_csv_file(tmp_path / "people.csv", ("file", "subject"), *rows)])
    return workspace


def assert_anomalies(rows, expected):
    """Assert that `rows` are the `expected` (flaw, subject) pairs, plus at most `MAX_FALSE_MORPH_COUNT` morphs."""
    actual = [(row["flaw"], row["subject"]) for row in rows]
    assert len(set(actual)) == len(actual)
    assert expected <= set(actual)
    unexpected_kinds = [kind for kind, _ in set(actual) - expected]
    assert set(unexpected_kinds) <= {"morph"}
    assert len(unexpected_kinds) <= MAX_FALSE_MORPH_COUNT


def test_audit_finds_each_anomaly_once_after_a_worker_is_killed(workspace_with_anomalies, populated_cli, tmp_path):
    assert api.audit_gallery(workspace_with_anomalies, wait=False) == []
    populated_cli.with_faults(kill_at=["commit", 2], once=tmp_path / "killed")("worker", "--drain", "--jobs", 1)
    assert (tmp_path / "killed").exists()

    populated_cli("gallery", "audit", "--format", "csv", "--output", tmp_path / "flaws.csv")
    rows = parse_csv_rows((tmp_path / "flaws.csv").read_text())
    assert list(rows[0]) == ["flaw", "subject", "others", "score", "status"]
    expected_others = {
        ("two_ids", "X-double"): "S001",
        ("two_faces", "S020"): "",
        ("morph", "A-morph"): f"{APPLICANT_ID} {HIDDEN_ID}",
    }
    assert_anomalies(rows, expected_others.keys())
    assert expected_others.items() <= {((row["flaw"], row["subject"]), row["others"]) for row in rows}

    # Nothing has changed, so no worker starts.
    assert "Running on" not in populated_cli("gallery", "audit").stderr


def test_morph_is_excluded_only_while_it_is_confirmed(workspace_with_anomalies, populated_cli, tmp_path):
    workspace = workspace_with_anomalies
    source_photo = copy_photo(tmp_path / "source.jpg", LIVE_DIRECTORY / f"{APPLICANT_ID}.jpg")
    later_photo = tmp_path / "later.jpg"
    Image.fromarray(sample.simulate_live_capture(APPLICANT_ID).pixels).save(later_photo)
    assert api.examine(workspace, source_photo, APPLICANT_ID).candidates[1].subject == "A-morph"

    api.audit_gallery(workspace)
    assert api.examine(workspace, source_photo, APPLICANT_ID).candidates[1].subject == "A-morph"
    assert "No such flaw" in populated_cli("gallery", "confirm", "A-morph", "--flaw", "two_faces", code=2).stderr
    populated_cli("gallery", "confirm", "A-morph", "--flaw", "morph")
    for photo, claimed_id in product((source_photo, later_photo), (APPLICANT_ID, None)):
        verdict = api.examine(workspace, photo, claimed_id)
        assert verdict.leads == []
        assert "A-morph" not in [candidate.subject for candidate in verdict.candidates]
    assert api.examine(workspace, later_photo).matched == APPLICANT_ID

    populated_cli("gallery", "dismiss", "A-morph", "--flaw", "morph")
    # These verdicts were made while the anomaly was confirmed.
    assert {rerun.result for rerun in rerun_cases(workspace, api.Selection(subject=APPLICANT_ID))} == {"same"}
    assert api.examine(workspace, source_photo, APPLICANT_ID).candidates[1].subject == "A-morph"
    assert ("morph", "A-morph") not in [anomaly[:2] for anomaly in api.audit_gallery(workspace)]


def test_removing_a_portrait_resolves_its_anomaly(workspace_with_anomalies, populated_cli):
    workspace = workspace_with_anomalies
    api.audit_gallery(workspace)
    assert "these ids, which stay: X-double" in populated_cli("gallery", "remove", "S001").stderr
    log_text = populated_cli("log", "--json").stdout
    assert "flaws:" in log_text
    assert derive_id("two_ids", "X-double") not in log_text
    misfiled_hash = hash_file(LIVE_DIRECTORY / "S043.jpg")
    (misfiled,) = (record for record in api.list_portraits(workspace) if record.sha256 == misfiled_hash)
    api.remove_portraits(workspace, [misfiled.portrait])

    output = populated_cli("gallery", "audit", "--format", "json").stdout
    assert_anomalies(json.loads(output), {("morph", "A-morph")})
    assert "S001" not in output
    assert list(api.Verification(workspace).faults()) == []


def test_new_portrait_reveals_an_anomaly_of_an_audited_subject(workspace, tmp_path):
    old_anomalies = api.audit_gallery(workspace)
    api.enrol(workspace, [copy_photo(tmp_path / "A-first.jpg", LIVE_DIRECTORY / "S002.jpg")])
    (anomaly,) = (anomaly for anomaly in api.audit_gallery(workspace) if anomaly not in old_anomalies)
    assert (anomaly.flaw, anomaly.subject, anomaly.others) == ("two_ids", "S002", ["A-first"])


def test_split_similarity_is_the_weakest_link_of_a_chain():
    # Unit vectors on a circle. The widest step, from 20 to 70 degrees, is narrower than the distance between the ends.
    angles = np.radians([90, 0, 70, 20])
    vectors = np.zeros((len(angles), SIMILARITY_COLUMNS.stop), np.float32)
    vectors[:, 0] = np.cos(angles)
    vectors[:, 1] = np.sin(angles)
    assert compute_split_similarity(vectors) == pytest.approx(compute_similarity(vectors[2], vectors[3]))
    assert compute_split_similarity(vectors[:1]) == 1
