"""Measure the gallery audit, the reverse search and case linking on a years trial, through the command line.

python -m benchmarks.investigation TRIAL --matcher DIR

A trial with known gallery anomalies, listed in register.csv, measures `gallery audit`. Any other trial measures the
reverse search (cold cases) and `rings`.
"""

import argparse
import csv
import tempfile
from collections import Counter, defaultdict
from itertools import combinations
from math import comb
from pathlib import Path
from unittest.mock import patch

from benchmarks.commands import prepare_workspace, run_command
from demorphctl.investigation import case_linking
from demorphctl.investigation.hidden_faces import link_hidden_faces
from demorphctl.workspace.workspace import Workspace


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def run_query(workspace_directory, *command):
    """Run `command`, and return its CSV rows and elapsed seconds."""
    usage = run_command(workspace_directory, *command, "--output", workspace_directory / "output.csv")
    return read_csv_rows(workspace_directory / "output.csv"), usage.seconds


def measure_audit(trial_directory, matcher_directory, workspace_directory):
    prepare_workspace(workspace_directory, matcher_directory, trial_directory / "gallery")
    reported, seconds = run_query(workspace_directory, "gallery", "audit")
    known_anomalies = read_csv_rows(trial_directory / "register.csv")
    subject_count = len(list((trial_directory / "gallery").iterdir()))
    for kind in ("two_ids", "morph"):
        expected = {row["subject"] for row in known_anomalies if row["flaw"] == kind}
        detected = expected & {row["subject"] for row in reported if row["flaw"] == kind}
        detected_as_other_kind = (expected - detected) & {
            name for row in reported for name in (row["subject"], *row["others"].split())
        }
        print(f"{kind}: {len(detected)} of {len(expected)}, and {len(detected_as_other_kind)} more under another flaw")
    false_subjects = {row["subject"] for row in reported} - {row["subject"] for row in known_anomalies}
    print(f"other subjects listed: {len(false_subjects)} of {subject_count - len(known_anomalies)}")
    _, repeat_seconds = run_query(workspace_directory, "gallery", "audit")
    print(f"{seconds:.1f} s, and {repeat_seconds:.1f} s with nothing new")


def measure_cold_cases(trial_directory, matcher_directory, workspace_directory):
    hidden_ids = {row["hidden"] for row in read_csv_rows(trial_directory / "truth.csv")}
    initial_gallery = workspace_directory.with_name("initial-gallery")
    initial_gallery.mkdir()
    for path in (trial_directory / "gallery").iterdir():
        if path.stem not in hidden_ids:
            (initial_gallery / path.name).symlink_to(path.resolve())
    prepare_workspace(workspace_directory, matcher_directory, initial_gallery)
    run_command(workspace_directory, "submit", "-q", "--manifest", trial_directory / "manifest.csv")
    run_command(workspace_directory, "worker", "-q", "--drain")
    run_command(
        workspace_directory,
        "gallery",
        "add",
        "-q",
        *(path for path in (trial_directory / "gallery").iterdir() if path.stem in hidden_ids),
    )

    def read_leads():
        return {
            (row["file"], row[column])
            for row in run_query(workspace_directory, "results")[0]
            for column in ("lead_1", "lead_2")
            if row[column]
        }

    reverse_search_seconds = run_command(workspace_directory, "worker", "-q", "--drain").seconds
    reverse_search_leads = read_leads()
    full_seconds = (
        run_command(workspace_directory, "retry", "-q", "--all").seconds
        + run_command(workspace_directory, "worker", "-q", "--drain").seconds
    )
    full_leads = read_leads()
    shared_count = len(reverse_search_leads & full_leads)
    extra_count = len(reverse_search_leads - full_leads)
    print(f"cold cases: {shared_count} of the {len(full_leads)} leads of `retry --all`, and {extra_count} others")
    ratio = reverse_search_seconds / full_seconds
    print(f"{reverse_search_seconds:.1f} s against {full_seconds:.1f} s: {ratio:.2f} of its time")


def measure_rings(trial_directory, workspace_directory):
    """Score the output of `rings`, and then that of thresholds set for other false link rates."""
    truth = {row["file"]: row for row in read_csv_rows(trial_directory / "truth.csv")}
    links, seconds = run_query(workspace_directory, "rings")
    print(f"rings: {summarize_links(links, truth)}, in {seconds:.1f} s")
    with Workspace.open(workspace_directory) as workspace:
        for rate in (0.04, 0.02, 0.0075, 0.005, 0.0025, 0.001):

            def link_at_rate(*arguments, rate=rate):
                return link_hidden_faces(*arguments[:-1], rate)

            with patch.object(case_linking, "link_hidden_faces", link_at_rate):
                links = [link.model_dump() for link in case_linking.find_rings(workspace)]
            print(f"at {rate}: {summarize_links(links, truth)}")


def get_contributors(truth_row):
    return {truth_row["applicant"], truth_row["hidden"]} - {""}


def summarize_links(links, truth):
    """Count true and false links. A link by a hidden face is false if its two cases share no contributor."""
    cases_by_face = defaultdict(list)
    for link in links:
        if link["role"] == "hidden_face":
            cases_by_face[link["through"]].append(truth[Path(link["file"]).name])
    # Morphs per hidden contributor who is not enrolled.
    morph_counts = Counter(
        row["hidden"] for row in truth.values() if row["hidden"] not in ("", *row["enrolled"].split())
    )
    true_count = 0
    falsely_linked_files = set()
    for cases in cases_by_face.values():
        for first, second in combinations(cases, 2):
            if first["hidden"] == second["hidden"] and morph_counts[first["hidden"]] >= 3:
                true_count += 1
            if get_contributors(first).isdisjoint(get_contributors(second)):
                falsely_linked_files |= {first["file"], second["file"]}
    possible_count = sum(comb(count, 2) for count in morph_counts.values() if count >= 3)
    return (
        f"{true_count} of {possible_count} true links, "
        f"and {len(falsely_linked_files)} of {len(truth)} cases with a false one"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trial", type=Path)
    parser.add_argument("--matcher", type=Path, required=True, help="an installed matcher's directory")
    parser.add_argument("--keep", type=Path, help="a new directory in which to leave the workspace")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        workspace_directory = (options.keep or Path(temporary_directory)) / "home"
        if (options.trial / "register.csv").exists():
            measure_audit(options.trial, options.matcher, workspace_directory)
        else:
            workspace_directory.parent.mkdir(exist_ok=True)
            measure_cold_cases(options.trial, options.matcher, workspace_directory)
            measure_rings(options.trial, workspace_directory)


if __name__ == "__main__":
    main()
