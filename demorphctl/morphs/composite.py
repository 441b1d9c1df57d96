"""Synthesize new identities by combining the facial features of several real people."""

from collections.abc import Sequence

import numpy as np

from demorphctl.faces.face import AlignedFace
from demorphctl.faces.landmarks import BROWS, EYES, LIPS, NOSE
from demorphctl.faces.regions import build_region_mask
from demorphctl.morphs.blend import blend_patch
from demorphctl.morphs.warp import Warp

_FEATURES = ((BROWS, 9), (NOSE, 9), (EYES, 13), (LIPS, 13))
"""Each feature's landmark indices, and the margin of skin in pixels that is copied with it."""
DONOR_COUNT = len(_FEATURES) + 2


def build_composite_face(donors: Sequence[AlignedFace]) -> AlignedFace:
    """Combine the skin and hair of the first of `donors`, the head shape of the second, and a feature of each other.

    Other captures of the same donors give another capture of the same synthetic identity.
    """
    skin_donor, shape_donor, *feature_donors = donors
    landmarks = 0.35 * skin_donor.landmarks + 0.65 * shape_donor.landmarks
    for (indices, _), donor in zip(_FEATURES, feature_donors, strict=True):
        landmarks[indices] = donor.landmarks[indices]
    warp = Warp(landmarks)
    pixels = warp(skin_donor)
    for (indices, margin), donor in zip(_FEATURES, feature_donors, strict=True):
        pixels = blend_patch(pixels, warp(donor), build_region_mask(landmarks[indices], margin))
    return AlignedFace(pixels, landmarks.astype(np.float32))
