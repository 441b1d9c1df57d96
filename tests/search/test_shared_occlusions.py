"""Glasses and scarves drawn by an independent program, on both gallery portraits and bona fide photos."""

from scipy.stats import binom

FALSE_LEAD_RATE = 0.05
PHOTOS_PER_GROUP = 12


def test_shared_occlusions_stay_within_false_lead_rate(external_data_directory, cli):
    data_directory = external_data_directory / "data" / "office-files" / "shared-wear"
    cli("init", "--matcher", "mobilefacenet", "--matcher-path", external_data_directory / "models" / "mobilefacenet")
    cli("gallery", "add", data_directory / "gallery")
    cli("calibrate", "--false-lead-rate", FALSE_LEAD_RATE)
    cli("submit", data_directory / "innocent")
    cli("worker", "--drain", "--jobs", 1)
    verdicts = cli.read_verdicts()

    max_false_lead_count = binom.ppf(0.95, PHOTOS_PER_GROUP, FALSE_LEAD_RATE)
    for group in ("bare", "glasses", "scarf"):
        outcomes = [verdict["outcome"] for file, verdict in verdicts.items() if file.startswith(f"{group}-")]
        assert len(outcomes) == PHOTOS_PER_GROUP
        assert set(outcomes) <= {"no_lead", "one_lead", "two_leads"}, group
        assert len(outcomes) - outcomes.count("no_lead") <= max_false_lead_count, group
