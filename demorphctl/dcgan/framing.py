"""Convert between aligned crops and dc-GAN's tensors. Training and inference share this code, so they cannot differ."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import cv2
import numpy as np

from demorphctl.faces.face import CROP_SIZE, FILL_GREY, AlignedFace
from demorphctl.faces.mtcnn import Mtcnn
from demorphctl.morphs.warp import Warp, apply_flow

_BORDER_WIDTH = 3
_SHAPE = (CROP_SIZE, CROP_SIZE)


@dataclass(frozen=True, eq=False)
class Framing:
    """The *window* is the part of an aligned crop that the network receives, resized to 256 x 256."""

    detector: Mtcnn | None
    """With a detector the window is its bounding box, as in the paper. Without one it is the whole crop."""
    warped_reference: bool
    """Whether the reference is warped onto the morph's landmarks."""
    _transform_cache: WeakKeyDictionary[AlignedFace, np.ndarray] = field(default_factory=WeakKeyDictionary, repr=False)

    def get_window_transform(self, face: AlignedFace) -> np.ndarray:
        """Return the 2 x 3 transform from the aligned crop of `face` to its window."""
        if self.detector is None:
            return np.eye(2, 3)
        # Detection is slow, and each source face is used in hundreds of training morphs.
        if face not in self._transform_cache:
            detections = self.detector.detect(face.pixels, CROP_SIZE / 3)
            if detections:
                top_left, bottom_right = detections[0].box.reshape(2, 2)
            else:
                top_left = face.landmarks.min(axis=0)
                bottom_right = face.landmarks.max(axis=0)
            scale = CROP_SIZE / (bottom_right - top_left)
            self._transform_cache[face] = np.c_[np.diag(scale), -scale * top_left]
        return self._transform_cache[face]

    def crop_to_window(self, pixels: np.ndarray, face: AlignedFace) -> np.ndarray:
        """Return the part of the aligned crop `pixels` that is in the window of `face`, 256 x 256 x 3."""
        if self.detector is None:
            return pixels
        return cv2.warpAffine(pixels, self.get_window_transform(face), _SHAPE, borderMode=cv2.BORDER_REPLICATE)

    def to_network_image(self, face: AlignedFace) -> np.ndarray:
        """Return the window of `face` as a 3 x 256 x 256 array in 0..1."""
        return _to_chw(self.crop_to_window(face.pixels, face))

    def build_image_inputs(self, morph: AlignedFace, reference: AlignedFace | None) -> np.ndarray:
        """Stack the channels of `morph`, of `reference` if given and, with `warped_reference`, of the warp's flow."""
        morph_image = self.to_network_image(morph)
        if reference is None:
            return morph_image
        if not self.warped_reference:
            return np.concatenate([morph_image, self.to_network_image(reference)])
        flow = Warp(morph.landmarks).compute_flow(reference.landmarks)
        return np.concatenate([morph_image, _to_chw(apply_flow(reference.pixels, flow)), flow.transpose(2, 0, 1)])

    def to_aligned_crops(self, outputs: np.ndarray, morph: AlignedFace) -> list[np.ndarray]:
        """Convert the network's `outputs` to crops that are aligned like `morph`, and grey outside its window."""
        chw_images = cv2.multiply(outputs.reshape(-1, CROP_SIZE), (255,), dtype=cv2.CV_8U).reshape(-1, 3, *_SHAPE)
        images = [cv2.merge(list(channels)) for channels in chw_images]
        if self.detector is None:
            return images
        # A replicated border lies outside the window, so that cropping to the window again interpolates no grey.
        border_translation = np.c_[np.zeros((2, 2)), (_BORDER_WIDTH, _BORDER_WIDTH)]
        padded_to_crop = cv2.invertAffineTransform(self.get_window_transform(morph) + border_translation)
        crops = []
        for image in images:
            padded = cv2.copyMakeBorder(
                image, _BORDER_WIDTH, _BORDER_WIDTH, _BORDER_WIDTH, _BORDER_WIDTH, cv2.BORDER_REPLICATE
            )
            crops.append(cv2.warpAffine(padded, padded_to_crop, _SHAPE, borderValue=(FILL_GREY,) * 3))
        return crops


FULL_CROP_FRAMING = Framing(detector=None, warped_reference=False)


def _to_chw(pixels: np.ndarray) -> np.ndarray:
    return np.stack(cv2.split(pixels)) / np.float32(255)
