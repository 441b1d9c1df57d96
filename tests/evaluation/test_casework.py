"""Casework rates from a batch's verdicts, and from a trial."""

import csv
import re

import pytest
from PIL import Image

from demorphctl.decision.policy import DecisionPolicy
from demorphctl.errors import InputError
from demorphctl.evaluation.casework.trial import analyze_trial, load_trial
from demorphctl.evaluation.workflow import EvaluationOptions, run_evaluation
from tests.conftest import SAMPLE_DIRECTORY
from tests.photos import APPLICANT_ID, HIDDEN_ID, copy_photo, write_csv_file
from tests.sample import load_sample_models

TRUTH_CSV = """file,condition,applicant,hidden,enrolled
1.jpg,blend,a,b,a b
2.jpg,blend,b,c,b c
3.jpg,splice,c,d,c d
4.jpg,splice,d,a,d a
5.jpg,blend,a,e,a
""" + "".join(f"real{index}.jpg,clean,b,,b\n" for index in range(19))
VERDICTS_CSV = """file,outcome,candidate_1,candidate_2,score_1,score_2,lead_1,lead_2,morph_score
flagged/1.jpg,two_leads,a,b,9,8,a,b,0.9
flagged/2.jpg,one_lead,b,c,9,4,b,,0.8
flagged/3.jpg,two_leads,c,x,9,7,c,x,0.1
flagged/4.jpg,unprocessable,,,,,,,
flagged/5.jpg,one_lead,a,x,9,5,a,,0.7
flagged/real0.jpg,one_lead,b,x,9,4.5,b,,0.75
""" + "".join(f"flagged/real{index}.jpg,no_lead,b,x,9,1,,,0.2\n" for index in range(1, 19))
PEOPLE_CSV = "id,gender,ethnicity\na,female,\nb,Male,p\nc,male,p\nd,female,q\n"


@pytest.fixture
def table_paths(tmp_path):
    """The input tables, by the name of their option."""
    paths = {}
    for option, text in {"truth": TRUTH_CSV, "verdicts": VERDICTS_CSV, "people": PEOPLE_CSV}.items():
        paths[option] = tmp_path / f"{option}.csv"
        paths[option].write_text(text)
    return paths


def test_verdict_rates_match_a_worked_example(cli, table_paths, tmp_path):
    process = cli("evaluate", "--output", tmp_path, *(f"--{option}={path}" for option, path in table_paths.items()))
    assert "unprocessable one: 1" in process.stderr

    def read_measures(table_name: str, group: str, key_column: str = "group") -> dict[str, float | str]:
        rows = csv.DictReader((tmp_path / f"evaluation-{table_name}.csv").read_text().splitlines())
        return {row["measure"]: row["note"] or float(row["value"]) for row in rows if row[key_column] == group}

    assert read_measures("leads", "all") == {
        "hidden enrolled": 4,
        "hidden is a candidate": 0.5,
        "hidden lead": 0.25,
        "other photos": 20,
        "false lead": 0.05,
        "wrong lead, of all": 2 / 24,
    }
    for group, expected_rate in {"male": 0.5, "female": 0, "p": 0.5, "not given": 0}.items():
        assert read_measures("leads", group)["hidden lead"] == expected_rate
    assert list(read_measures("leads-swept", "all").values()) == ["sample too small", 0.25, 0.5]
    printed_counts = dict(re.findall(r"(?m)^(\w+) .*\((\d+ of \d+)\)$", process.stdout))
    assert printed_counts == {
        "processed": "23 of 24",
        "pair": "2 of 4",
        "hidden_found": "2 of 4",
        "hidden_swept": "1 of 4",
        "hidden_lead": "1 of 4",
        "false_lead": "1 of 20",
        "wrong_lead": "2 of 24",
        "false_alert": "0 of 19",
        "by_chance": "0 of 20",
    }
    assert read_measures("detection", "all", "method")["MACER at 10% BSCER"] == pytest.approx(2 / 5)
    assert "by ethnicity" in (tmp_path / "evaluation.html").read_text()


@pytest.mark.parametrize(
    ("option", "text", "expected_message"),
    [
        ("verdicts", "file,outcome\n1.jpg,no_lead\n", "no column 'candidate_1'"),
        ("verdicts", VERDICTS_CSV + "other/1.jpg,no_lead,,,,,,,\n", "2 verdicts have this name"),
        ("verdicts", VERDICTS_CSV.replace(".jpg", ".png"), "same batch"),
        ("verdicts", VERDICTS_CSV.replace("9,8", "9,high"), "row 2, column 'score_2'"),
        ("truth", TRUTH_CSV + "1.jpg,blend,a,b,a b\n", "same file"),
        ("people", "id,sex\n001,male\n", "ids are the same"),
        ("people", PEOPLE_CSV + "a,male,\n", "another sex"),
    ],
)
def test_invalid_input_table_is_rejected(table_paths, option, text, expected_message):
    table_paths[option].write_text(text)
    with pytest.raises(InputError, match=expected_message):
        run_evaluation(EvaluationOptions(**table_paths))


def test_bundled_sample_runs_as_a_trial_without_a_workspace(cli, tmp_path):
    process = cli("evaluate", "--trial", SAMPLE_DIRECTORY, "--matcher", "dlib", "--output", tmp_path)
    lines_by_measure = {line.split()[0]: line for line in process.stdout.splitlines() if line}
    assert lines_by_measure["processed"].count("(12 of 12)") == 3
    assert lines_by_measure["hidden_found"].count("(6 of 6)") >= 2
    assert lines_by_measure["false_lead"].count("(0 of 6)") == 3
    assert not cli.home.exists()


def test_trial_counts_a_case_as_unprocessable_where_the_worker_does(tmp_path):
    for subject_id in (APPLICANT_ID, HIDDEN_ID, "S001", "S002"):
        copy_photo(tmp_path / "gallery" / f"{subject_id}.jpg", SAMPLE_DIRECTORY / "gallery" / f"{subject_id}.jpg")
    Image.new("RGB", (300, 300), "grey").save(tmp_path / "blank.jpg")
    manifest_rows = [
        ("valid.jpg", APPLICANT_ID, ""),
        ("unusable-live-capture.jpg", APPLICANT_ID, "blank.jpg"),
        ("ambiguous-id.jpg", APPLICANT_ID.lower(), ""),
    ]
    truth_rows = []
    for filename, _, _ in manifest_rows:
        copy_photo(tmp_path / filename)
        truth_rows.append((filename, APPLICANT_ID, HIDDEN_ID, f"{APPLICANT_ID} {HIDDEN_ID}"))
    write_csv_file(tmp_path / "manifest.csv", ("file", "applicant", "reference"), *manifest_rows)
    write_csv_file(tmp_path / "truth.csv", ("file", "applicant", "hidden", "enrolled"), *truth_rows)
    models = load_sample_models()
    trial = load_trial(tmp_path, models.detector, models.template_extractor)
    policy = DecisionPolicy(models.score_fusion.similarity_thresholds)

    with_manifest = analyze_trial(trial, models.score_fusion, policy, use_manifest=True)
    photos_only = analyze_trial(trial, models.score_fusion, policy, use_manifest=False)

    assert [photo.is_processed for photo in with_manifest] == [True, False, False]
    assert [photo.is_processed for photo in photos_only] == [True, True, True]
