"""An application: all versions of one case. A correction adds a version, and exactly one version is current."""

from collections.abc import Collection

from sqlalchemy import ColumnElement, Connection, func, select

from demorphctl.cases.case import Case, invalidate_batch_files, read_cases, update_case
from demorphctl.db.schema import cases
from demorphctl.errors import InputError
from demorphctl.workspace.workspace import Workspace


def filter_by_applications(condition: ColumnElement[bool]) -> ColumnElement[bool]:
    """Return a condition for all versions of each application that has a version matching `condition`."""
    application_ids = select(func.coalesce(cases.c.application, cases.c.id)).where(condition).correlate(None)
    is_first_version = cases.c.id.in_(application_ids) & cases.c.application.is_(None).is_(True)
    return is_first_version | cases.c.application.in_(application_ids)


def read_versions(connection: Connection, case_id: str) -> list[Case]:
    """Return all versions of the application of `case_id`, oldest first."""
    versions = read_cases(connection, filter_by_applications(cases.c.id == case_id))
    return sorted(versions, key=lambda version: (version.submitted_at, version.id))


def validate_unambiguous_name(name: str, matching_cases: Collection[Case]) -> None:
    """Raise `InputError` if `matching_cases`, which the case number `name` selects, are of several applications."""
    case_id_by_application = {
        case.application_id: case.id for case in sorted(matching_cases, key=lambda case: case.replaced_by is None)
    }
    if len(case_id_by_application) > 1:
        case_ids = " or ".join(sorted(case_id_by_application.values()))
        raise InputError(f"{name} does not identify exactly one case: give its case_id ({case_ids}).")


def replace_version(workspace: Workspace, connection: Connection, old_id: str, new_id: str) -> None:
    """Replace the case `old_id` with `new_id`, which joins its application together with any versions of its own."""
    (old_case,) = read_cases(connection, cases.c.id == old_id)
    for version in read_versions(connection, new_id):
        if version.application_id != old_case.application_id:
            update_case(workspace, connection, "corrected", version, application=old_case.application_id)
    update_case(workspace, connection, "replaced", old_case, replaced_by=new_id, waiting_since=None)
    invalidate_batch_files(connection, [old_case.batch])
