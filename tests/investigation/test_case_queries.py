"""`examine`, the options that select cases, and `stats`."""

import json
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from demorphctl import api
from tests.conftest import SAMPLE_DIRECTORY
from tests.photos import APPLICANT_ID, HIDDEN_ID, MORPH_PATH, copy_photo

MORPH_FILE = f"flagged/{MORPH_PATH.name}"
ONE_DAY = timedelta(days=1)


def test_examine_gives_the_same_verdict_as_a_worker(workspace, populated_cli, tmp_path):
    photo = copy_photo(tmp_path / "a.jpg")
    live_capture = SAMPLE_DIRECTORY / "live" / f"{APPLICANT_ID}.jpg"
    options = ("--applicant", APPLICANT_ID, "--reference", live_capture, "--case", "U-1", "--format", "json")
    (verdict,) = json.loads(populated_cli("examine", photo, *options).stdout)
    assert verdict["candidates"] == populated_cli.read_verdicts("--batch", "sample")[MORPH_FILE]["candidates"]
    assert (workspace.home / "batches" / f"{verdict['batch']}.csv").exists()

    repeated = api.examine(workspace, photo, APPLICANT_ID, live_capture, case="U-1")
    assert (repeated.case_id, repeated.run) == (verdict["case_id"], 1)
    assert workspace.queue.storage.count_unfinished(9) == 0
    with pytest.raises(api.DemorphError, match="differ only by case"):
        api.examine(workspace, photo, APPLICANT_ID.lower())
    assert list(api.Verification(workspace).faults()) == []


def test_selection_options_filter_cases(workspace, populated_cli, tmp_path):
    for batch in ("monday", "tuesday"):
        api.examine(workspace, copy_photo(tmp_path / f"{batch}.jpg"), batch=batch)
    batch_options = ("--batch", "monday", "--batch", "tuesday")
    assert populated_cli.read_verdicts(*batch_options).keys() == {"monday.jpg", "tuesday.jpg"}

    assert populated_cli.read_verdicts("--subject", HIDDEN_ID).keys() >= {MORPH_FILE, "monday.jpg", "tuesday.jpg"}
    # S043 is an applicant who is not enrolled.
    assert populated_cli.read_verdicts("--subject", "S043").keys() == {"flagged/photo-10.jpg"}
    assert "no subject S999" in populated_cli("results", "--subject", "S999", code=2).stderr

    days = [verdict.submitted_at.date() for verdict in api.read_verdicts(workspace)]
    first_day = min(days)
    last_day = max(days)
    assert len(populated_cli.read_verdicts("--since", f"{first_day:%d.%m.%Y}", "--until", f"{last_day:%d %b %Y}")) == 14
    for selection in (api.Selection(since=last_day + ONE_DAY), api.Selection(until=first_day - ONE_DAY)):
        assert list(api.read_verdicts(workspace, selection)) == []

    page = populated_cli("report", *batch_options, "--since", first_day, "--output", "-").stdout
    assert page.count("<article") == 2


def test_stats_agree_with_the_stored_verdicts(workspace, populated_cli, tmp_path):
    first_lead, second_lead, *_ = (verdict for verdict in api.read_verdicts(workspace) if verdict.leads)
    api.review(workspace, first_lead.case_id, "confirmed")
    api.review(workspace, second_lead.case_id, "rejected")
    # The photo shows S043, so this case has an alert and no lead.
    impostor_photo = copy_photo(tmp_path / "a.jpg", SAMPLE_DIRECTORY / "flagged" / "photo-10.jpg")
    impostor = api.examine(workspace, impostor_photo, "S016")
    assert (impostor.leads, impostor.alerts) == ([], ["photo_is_not_applicant"])
    api.review(workspace, impostor.case_id, "confirmed")

    expected = Counter(cases=14, waiting=1, confirmed=2, rejected=1, leads_confirmed=1, leads_rejected=1)
    for verdict in api.read_verdicts(workspace):
        expected.update([verdict.outcome, *verdict.alerts])
    api.submit(workspace, [copy_photo(tmp_path / "b.jpg")])

    months = json.loads(populated_cli("stats", "--since", "2000", "--format", "json").stdout)
    totals = Counter()
    for month in months:
        totals.update({column: count for column, count in month.items() if column != "month"})
    assert totals == expected
    assert api.read_stats(workspace, api.Selection(since=datetime.now(UTC).date() + ONE_DAY)) == []
    assert months[0]["month"] in populated_cli("stats").stdout.splitlines()[0]
