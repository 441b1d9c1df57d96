"""`rings`."""

from collections import defaultdict

from demorphctl import api
from demorphctl.faces.face import decode_jpeg
from demorphctl.inputs.generated_images import is_generated_image
from tests.conftest import SAMPLE_DIRECTORY
from tests.photos import APPLICANT_ID, HIDDEN_ID, MORPH_PATH, copy_photo, create_morph, parse_csv_rows, write_csv_file
from tests.sample import compute_embedding, load_sample_models, load_sample_portrait


def examine_batch(workspace, directory, applicant_by_photo):
    """Submit the photos, which are in `directory`, as batch `night`, and decide them."""
    rows = [(photo.name, applicant_id) for photo, applicant_id in applicant_by_photo.items()]
    api.submit(workspace, manifest=write_csv_file(directory / "night.csv", ("file", "applicant"), *rows))
    api.work(workspace)


def test_morphs_with_the_same_unenrolled_contributor_are_linked(workspace, populated_cli, tmp_path):
    api.remove_subjects(workspace, ["S030"])
    applicant_by_photo = {
        create_morph(tmp_path / f"{applicant_id}.jpg", applicant_id, "S030"): applicant_id
        for applicant_id in ("S015", "S016", "S017")
    }
    examine_batch(workspace, tmp_path, applicant_by_photo)

    files_by_face = defaultdict(set)
    for link in parse_csv_rows(populated_cli("rings", "--format", "csv", "--faces", tmp_path / "faces").stdout):
        if link["role"] == "hidden_face":
            files_by_face[link["through"]].add(link["file"])
    morph_files = {photo.name for photo in applicant_by_photo}
    assert any(len(files & morph_files) >= 2 for files in files_by_face.values())
    # At the sample's false-link rate of 5%, any model may link one unrelated case.
    assert len(set().union(*files_by_face.values()) - morph_files) <= 1

    label = max(files_by_face, key=lambda label: len(files_by_face[label] & morph_files))
    jpeg = (tmp_path / "faces" / f"{label.replace(' ', '-')}.jpg").read_bytes()
    assert is_generated_image(jpeg)
    embedding = compute_embedding(load_sample_models().detector.fit_landmarks(decode_jpeg(jpeg)))
    similarities = {
        subject_id: embedding @ compute_embedding(load_sample_portrait(subject_id))
        for subject_id in ("S030", *applicant_by_photo.values())
    }
    assert max(similarities, key=similarities.get) == "S030"
    process = populated_cli("rings", "--faces", populated_cli.home / "cases" / "faces", code=2)
    assert "workspace's own files" in process.stderr
    assert not (populated_cli.home / "cases" / "faces").exists()


def test_shared_subject_links_only_distinct_photos(workspace, populated_cli, tmp_path):
    applicant_by_photo = {
        copy_photo(tmp_path / "resubmitted.jpg", SAMPLE_DIRECTORY / "flagged" / "photo-06.jpg"): "S006",
        copy_photo(tmp_path / "lead-applies.jpg", SAMPLE_DIRECTORY / "gallery" / f"{HIDDEN_ID}.jpg"): HIDDEN_ID,
    }
    examine_batch(workspace, tmp_path, applicant_by_photo)

    links = api.find_rings(workspace)
    is_lead_by_file = {link.file: "lead" in link.role for link in links if link.through == HIDDEN_ID}
    assert is_lead_by_file == {f"flagged/{MORPH_PATH.name}": True, "lead-applies.jpg": False}
    assert "resubmitted.jpg" not in {link.file for link in links}
    assert HIDDEN_ID in {link.through for link in api.find_rings(workspace, api.Selection(subject=APPLICANT_ID))}
    assert "also has a part in 1 other case" in populated_cli("report", "--batch", "night", "--output", "-").stdout
