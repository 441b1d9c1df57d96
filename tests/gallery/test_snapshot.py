"""Portraits that are enrolled after the workers' snapshot was built."""

import shutil
from contextlib import contextmanager

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import Engine, event

from demorphctl.cases.context import SearchContext
from demorphctl.db.ids import derive_id, get_stat_signature
from demorphctl.gallery.snapshot import GalleryLoader
from demorphctl.gallery.store import PORTRAITS_QUERY, Portrait, store_portraits
from demorphctl.investigation.reverse_search import ReverseSearchStep
from demorphctl.search.gallery import Gallery
from demorphctl.search.portrait_rows import PortraitRows
from demorphctl.search.templates import TEMPLATE_DTYPE, TemplateLayout
from demorphctl.workspace.maintenance_jobs import MaintenanceJob
from tests.conftest import SAMPLE_DIRECTORY
from tests.photos import HIDDEN_ID, MORPH_PATH, copy_photo

LAYOUT = TemplateLayout(8, 8)


def build_rows(portraits):
    """Build rows from (subject id, seed) pairs. The seed determines the portrait's id and its template."""
    subject_ids, seeds = zip(*sorted(portraits), strict=True)
    templates = [np.random.default_rng(seed).normal(size=LAYOUT.template_dim) for seed in seeds]
    portrait_ids = [f"{seed:04}" for seed in seeds]
    return PortraitRows(np.array(subject_ids), np.array(templates, TEMPLATE_DTYPE), np.array(portrait_ids, "S16"))


def build_gallery(rows, **options):
    return Gallery(rows.subjects, rows.templates, LAYOUT, None, portrait_ids=rows.ids, **options)


def get_snapshot_signatures(cli):
    return {path: get_stat_signature(path) for path in cli.home.glob("cache/gallery-*/*")}


def store_portrait_copies(workspace, subject_ids):
    """Enrol a copy of a stored template for each of `subject_ids`, without running a model."""
    with workspace.write_transaction() as connection:
        original = Portrait(**connection.execute(PORTRAITS_QUERY.limit(1)).one()._asdict())
        copies = [
            original._replace(id=derive_id(subject_id), subject=subject_id, face=b"", picture=None)
            for subject_id in subject_ids
        ]
        store_portraits(workspace, connection, copies)


@contextmanager
def record_sqlite_steps():
    """Yield a list that gains an element for each step of SQLite's virtual machine, as a measure of its work."""
    steps = []
    connections = set()

    def install_handler(_connection, cursor, *_):
        connections.add(cursor.connection)
        cursor.connection.set_progress_handler(lambda: steps.append(None), 1)

    event.listen(Engine, "before_cursor_execute", install_handler)
    try:
        yield steps
    finally:
        event.remove(Engine, "before_cursor_execute", install_handler)
        for connection in connections:
            connection.set_progress_handler(None, 1)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(
    st.lists(st.sampled_from(["A", "S007", "S007", "S1", "S299", "s007", "Zoë with a long name"]), min_size=1),
    st.booleans(),
)
def test_merged_gallery_equals_a_rebuilt_gallery(appended_ids, is_large):
    snapshot_portraits = [(f"S{index % 300:03}", 2 * index) for index in range(330)]
    appended_portraits = [(subject_id, 2 * 41 * index + 1) for index, subject_id in enumerate(appended_ids)]
    base = build_gallery(build_rows(snapshot_portraits), max_exact_search_size=0 if is_large else 1000)
    merged = build_gallery(build_rows(snapshot_portraits).merge_rows(build_rows(appended_portraits)), base=base)
    rebuilt = build_gallery(build_rows(snapshot_portraits + appended_portraits))

    indices = np.arange(len(rebuilt))
    assert merged.is_large == is_large
    assert list(map(merged.get_subject_id, indices)) == list(map(rebuilt.get_subject_id, indices))
    assert np.array_equal(merged.get_reference_embeddings(indices), rebuilt.get_reference_embeddings(indices))
    for subject_id in {"S000", "S299", *appended_ids}:
        subject_index = rebuilt.get_subject_index(subject_id)
        first_row = rebuilt.get_subject_rows(subject_index)[0]
        (query,) = rebuilt.get_reference_embeddings(np.array([subject_index]))
        misspelt_id = f"{subject_id.upper()} "
        assert merged.get_portrait_ids(subject_id) == rebuilt.get_portrait_ids(subject_id)
        assert np.array_equal(merged.templates[first_row], rebuilt.templates[first_row])
        assert merged.index.find_nearest(query, 5).tolist() == rebuilt.index.find_nearest(query, 5).tolist()
        assert rebuilt.find_similar_id(misspelt_id) is not None
        assert merged.find_similar_id(misspelt_id) == rebuilt.find_similar_id(misspelt_id)


def test_appended_portrait_is_searched_without_a_new_snapshot(populated_cli, tmp_path):
    populated_cli("gallery", "remove", HIDDEN_ID)
    populated_cli("submit", copy_photo(tmp_path / "before" / "1.jpg", MORPH_PATH), "--batch", "before")
    populated_cli("worker", "--drain")
    signatures = get_snapshot_signatures(populated_cli)
    assert signatures

    portrait = copy_photo(tmp_path / "Émile.jpg", SAMPLE_DIRECTORY / "gallery" / f"{HIDDEN_ID}.jpg")
    populated_cli("gallery", "add", portrait, "--allow-erased")
    populated_cli("submit", copy_photo(tmp_path / "after" / "2.jpg", MORPH_PATH), "--batch", "after")
    populated_cli("worker", "--drain")
    (verdict,) = populated_cli.read_verdicts("--batch", "after").values()
    assert "Émile" in [candidate["subject"] for candidate in verdict["candidates"] if candidate["lead"]]
    assert get_snapshot_signatures(populated_cli) == signatures

    shutil.rmtree(populated_cli.home / "cache")
    populated_cli("verify", "--case", verdict["case_id"])


def test_cost_of_loading_a_new_portrait_is_independent_of_gallery_size(workspace):
    loader = GalleryLoader(workspace)

    def count_steps_for_new_portrait(subject_id):
        revision = loader.load().state.gallery_revision
        store_portrait_copies(workspace, [subject_id])
        with record_sqlite_steps() as steps:
            loaded = loader.load()
            context = SearchContext(loaded.state, loaded.models, loaded.gallery, calibration=None)
            ReverseSearchStep.run(workspace, context, MaintenanceJob("cold", revision, revision + 1, "", "g"))
        assert loaded.gallery.get_subject_index(subject_id) is not None
        return len(steps)

    small_gallery_steps = count_steps_for_new_portrait("first")
    added_count = 1000
    store_portrait_copies(workspace, [f"copy-{index}" for index in range(added_count)])
    large_gallery_steps = count_steps_for_new_portrait("second")
    # A scan of the gallery takes at least one step for each portrait.
    assert small_gallery_steps > 0
    assert large_gallery_steps - small_gallery_steps < added_count / 2
