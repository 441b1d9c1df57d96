"""One face from several morphs that hide the same person."""

from collections.abc import Sequence

import numpy as np

from demorphctl.dcgan.demorpher import Demorpher
from demorphctl.dcgan.loading import AnyDemorpher
from demorphctl.dcgan.standard import StandardDemorpher, normalize_identity
from demorphctl.faces.detector import FaceDetector
from demorphctl.faces.face import AlignedFace, to_uint8
from demorphctl.faces.regions import replace_background
from demorphctl.morphs.warp import Warp

type MorphWithReference = tuple[AlignedFace, AlignedFace]
"""A morph, and another photo of its known contributor."""


def draw_pooled_face(
    demorpher: AnyDemorpher, detector: FaceDetector, cases: Sequence[MorphWithReference]
) -> np.ndarray:
    """Return the aligned crop, on grey, of the person who is hidden in all of `cases`."""
    if not cases:
        raise ValueError("A pooled face needs at least one case, but cases is empty.")
    if isinstance(demorpher, StandardDemorpher):
        crop = _draw_mean_identity(demorpher, cases)
    else:
        crop = _average_hidden_faces(demorpher, detector, cases)
    return replace_background(detector.fit_landmarks(crop))


def _draw_mean_identity(demorpher: StandardDemorpher, cases: Sequence[MorphWithReference]) -> np.ndarray:
    """Draw the mean of the hidden identities on the photo whose own estimate is nearest to that mean."""
    # Only the identities are kept, because the feature maps of each photo take several megabytes.
    identities = np.array([demorpher.encode_photo(*case).hidden_identity for case in cases])
    mean_identity = normalize_identity(identities.mean(axis=0))
    nearest_case = cases[int((identities @ mean_identity).argmax())]
    certainty = 1 - len(cases) ** -0.5  # The fraction of the error that a mean of independent estimates removes.
    return demorpher.draw_face(demorpher.encode_photo(*nearest_case), mean_identity, certainty)


def _average_hidden_faces(
    demorpher: Demorpher, detector: FaceDetector, cases: Sequence[MorphWithReference]
) -> np.ndarray:
    """Average the hidden faces in their mean shape, for a model that cannot be given an identity."""
    faces = [detector.fit_landmarks(demorpher.reconstruct(*case)[0]) for case in cases]
    warp = Warp(np.mean([face.landmarks for face in faces], axis=0))
    return to_uint8(np.mean([warp(face) for face in faces], axis=0))
