import json
from importlib.metadata import version

import pytest

from tests.conftest import Cli

HEAVY_MODULES = ["numpy", "cv2", "onnxruntime", "alembic", "torch", "PIL", "scipy"]


def test_lightweight_commands_import_no_heavy_module(populated_cli, tmp_path):
    import_log = tmp_path / "loaded"
    cli = populated_cli.with_faults(watch=import_log, modules=HEAVY_MODULES)
    assert "gallery" in cli("--help").stdout
    assert "40 subjects" in cli("status").stdout
    assert cli("--version").stdout == f"demorphctl {version('demorphctl')}\n"
    assert not import_log.exists(), import_log.read_text()


def test_bash_completes_command_names(cli):
    completion_cli = cli.with_env(_DEMORPHCTL_COMPLETE="complete_bash", COMP_WORDS="demorphctl su", COMP_CWORD=1)
    assert completion_cli().stdout == "submit\n"


def test_home_is_accepted_before_or_after_the_command(populated_cli, tmp_path):
    other_cli = Cli(tmp_path / "other")
    assert "demorphctl init" in other_cli("status", code=3).stderr
    global_option_output = other_cli("--home", populated_cli.home, "status").stdout
    assert other_cli("status", "--home", populated_cli.home).stdout == global_option_output
    assert not other_cli.home.exists()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["submit"], "--manifest"),
        (["submit", "no-such-directory"], "no-such-directory"),
        (["results", "--batch", "no-such-batch"], "demorphctl status"),
        (["results", "--output", "no-such-directory/out.csv"], "no-such-directory does not exist"),
        (["model", "use", "no-such-model"], "model install"),
        (["retry", "--outcome", "lead"], "one_lead"),
    ],
)
def test_invalid_argument_logs_one_error(populated_cli, arguments, expected_message):
    (line,) = populated_cli("--log-format", "json", *arguments, code=2).stderr.splitlines()
    assert expected_message in json.loads(line)["message"]


def test_demo_rejects_a_real_workspace(populated_cli):
    (populated_cli.home / "demo").unlink()
    assert "of its own" in populated_cli("demo", populated_cli.home, code=2).stderr


def test_doctor_reports_only_the_permissions_of_a_world_readable_workspace(populated_cli):
    populated_cli.home.chmod(0o755)
    diagnoses = {row["check"]: row for row in json.loads(populated_cli("doctor", "--json", code=7).stdout)}
    assert "chmod 700" in diagnoses.pop("privacy")["detail"]
    assert {row["result"] for check, row in diagnoses.items() if check not in ("disk", "gpu")} == {"ok"}
