"""Reconstruct a photo's contributors with dc-GAN, and rank subjects for each face.

The results are shown to the examiner, and do not affect the decision.
"""

from dataclasses import dataclass

import numpy as np

from demorphctl.dcgan.loading import AnyDemorpher
from demorphctl.dcgan.standard import StandardDemorpher
from demorphctl.decision.decision import Ranked
from demorphctl.faces.face import AlignedFace
from demorphctl.faces.regions import replace_background
from demorphctl.search.identification import Probe, SearchResult
from demorphctl.search.index import select_top_indices
from demorphctl.search.model_set import ModelSet
from demorphctl.search.normalization import compute_similarity
from demorphctl.search.pair_search import PairSearch
from demorphctl.search.templates import MIXTURE_COLUMNS

NEAREST_SUBJECT_COUNT = 7
"""Enough for a line-up of six that excludes the applicant."""


@dataclass(frozen=True)
class Reconstruction:
    faces: dict[str, np.ndarray]
    """Generated aligned crops: `face_1`, `face_2` and, if one contributor is known or was found, `face_hidden`."""
    nearest_subjects: dict[str, list[Ranked]]
    """The nearest shortlisted subjects to `photo` and to each of `faces`."""
    are_copies: bool
    """Whether `face_1` and `face_2` are at least as similar as two photos of one person typically are."""


def reconstruct_contributors(
    photo: Probe, live_capture: Probe | None, search_result: SearchResult, models: ModelSet
) -> Reconstruction:
    """Run the reference-free model on `photo`, and the differential model too if one contributor is known."""
    first_crop, second_crop = _run_demorpher(models.reference_free, models, photo)
    crops = {"face_1": first_crop, "face_2": second_crop}
    if isinstance(models.reference_free, StandardDemorpher):  # It warps each face to its own shape.
        faces = {name: models.detector.fit_landmarks(crop) for name, crop in crops.items()}
    else:  # These two stay so close to the photo that its landmarks align them.
        faces = {name: photo.face.with_pixels(crop) for name, crop in crops.items()}

    known_contributor = get_first_contributor(live_capture, search_result)
    if known_contributor:
        (hidden_crop,) = _run_demorpher(models.differential, models, photo, known_contributor)
        faces["face_hidden"] = models.detector.fit_landmarks(hidden_crop)
        crops["face_hidden"] = replace_background(faces["face_hidden"])

    pair_search = search_result.pair_search
    embeddings = {"photo": pair_search.photo_vector[MIXTURE_COLUMNS]}
    for name, face in faces.items():
        embeddings[name] = _compute_centered_embedding(face, pair_search, models)
    mated_cosine = models.score_fusion.session_variation.cosine["mixture"]
    are_copies = bool(embeddings["face_1"] @ embeddings["face_2"] > mated_cosine)
    return Reconstruction(crops, rank_shortlisted_subjects(pair_search, embeddings), are_copies)


def rank_subjects_for_photo(pair_search: PairSearch) -> dict[str, list[Ranked]]:
    """Return the equivalent of `Reconstruction.nearest_subjects` for a case without reconstructions."""
    return rank_shortlisted_subjects(pair_search, {"photo": pair_search.photo_vector[MIXTURE_COLUMNS]})


def rank_shortlisted_subjects(pair_search: PairSearch, embeddings: dict[str, np.ndarray]) -> dict[str, list[Ranked]]:
    """Rank the subjects that `pair_search` has shortlisted, for each of the normalized mixture `embeddings`."""
    references = {index: reference for index, reference in sorted(pair_search.loaded_references.items()) if reference}
    if not references:
        return {}
    subject_indices = list(references)
    reference_embeddings = np.array([reference.vector[MIXTURE_COLUMNS] for reference in references.values()])
    rankings = {}
    for name, embedding in embeddings.items():
        similarities = reference_embeddings @ embedding
        rankings[name] = [
            Ranked(
                subject=pair_search.gallery.get_subject_id(subject_indices[position]),
                similarity=round(float(similarities[position]), 4),
            )
            for position in select_top_indices(similarities, NEAREST_SUBJECT_COUNT)
        ]
    return rankings


def get_first_contributor(live_capture: Probe | None, search_result: SearchResult) -> Probe | None:
    """Return an image of the contributor whom the search projected out.

    That is `live_capture` if the search started from it or found no enrolled contributor, and otherwise the
    contributor's portrait that is most similar to the photo.
    """
    pair_search = search_result.pair_search
    gallery = pair_search.gallery
    if search_result.decision.mode != "applicant_known":
        pair = search_result.scores.photo_only_pair
    elif search_result.applicant.uses_live_capture:
        return live_capture
    else:
        pair = search_result.scores.applicant_pair
    subject_index = gallery.get_subject_index(pair.first.subject) if pair else None
    if subject_index is None:
        return live_capture

    excluded_rows = pair_search.excluded_rows.get(subject_index, ())
    rows = [row for row in gallery.get_subject_rows(subject_index) if row not in excluded_rows]
    similarities = compute_similarity(gallery.get_portrait_vectors(rows), pair_search.photo_vector)
    best_row = rows[int(similarities.argmax())]
    return Probe(gallery.load_face(best_row), gallery.templates[best_row])


def _run_demorpher(
    demorpher: AnyDemorpher, models: ModelSet, photo: Probe, known_contributor: Probe | None = None
) -> list[np.ndarray]:
    embeddings = []
    # The bundled models' face encoder is the mixture network, whose output is already in the templates.
    if demorpher.is_encoded_by(models.template_extractor.mixture):
        embeddings = [probe.template[MIXTURE_COLUMNS] for probe in (photo, known_contributor) if probe]
    return demorpher.reconstruct(photo.face, known_contributor.face if known_contributor else None, embeddings)


def _compute_centered_embedding(face: AlignedFace, pair_search: PairSearch, models: ModelSet) -> np.ndarray:
    """Return the mixture embedding of `face`, centered on the gallery's mean and scaled to unit length."""
    centered = models.template_extractor.mixture.embed(face) - pair_search.gallery.normalizer.mean[MIXTURE_COLUMNS]
    return np.asarray(centered / np.linalg.norm(centered))
