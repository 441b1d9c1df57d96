"""Draw synthetic occlusions over a face: glasses, a headscarf, a stamp or a hologram."""

import string
from collections.abc import Callable

import cv2
import numpy as np

from demorphctl.faces.face import CROP_SIZE, AlignedFace, to_uint8
from demorphctl.faces.landmarks import compute_anchors
from demorphctl.faces.regions import build_region_mask, get_face_outline

_ANGLES = np.linspace(0, 2 * np.pi, 40)
_UNIT_CIRCLE = np.c_[np.cos(_ANGLES), np.sin(_ANGLES)]
_SUBPIXEL_BITS = 3


def draw_glasses(face: AlignedFace, rng: np.random.Generator) -> AlignedFace:
    """Draw frames whose shape ranges from oval to nearly square, and whose width from thin to heavy."""
    left_eye, right_eye = compute_anchors(face.landmarks)[:2]
    lens_radii = np.linalg.norm(right_eye - left_eye) * rng.uniform((0.33, 0.2), (0.46, 0.38))
    superellipse = np.sign(_UNIT_CIRCLE) * np.abs(_UNIT_CIRCLE) ** rng.uniform(0.25, 1)
    rim = superellipse * lens_radii + (0, rng.uniform(0, 6))

    outline_x = get_face_outline(face.landmarks)[:, 0]
    to_right_edge = np.array([lens_radii[0], -3])
    to_left_edge = to_right_edge * (-1, 1)
    bridge = np.array([left_eye + to_right_edge, right_eye + to_left_edge])
    left_temple = np.array([left_eye + to_left_edge, (outline_x.min(), left_eye[1] - 6)])
    right_temple = np.array([right_eye + to_right_edge, (outline_x.max(), right_eye[1] - 6)])

    color = rng.uniform(0, 1, 3) * rng.choice([50, 110, 200])
    lines = [left_eye + rim, right_eye + rim, bridge, left_temple, right_temple]
    mask = _draw_line_mask(lines, thickness=int(rng.integers(1, 7)))
    return _blend_color(face, mask * rng.uniform(0.7, 1), color)


def draw_headscarf(face: AlignedFace, rng: np.random.Generator) -> AlignedFace:
    """Draw plain cloth over the hair, ears and neck, up to the face's outline or slightly inside it."""
    outline = get_face_outline(face.landmarks, hairline=rng.uniform(0, 0.7))
    face_mask = build_region_mask(outline, margin=rng.uniform(-12, 3))
    opacity = ((0.5 - face_mask) * 4 + 0.5).clip(0, 1)  # the inverted mask, with a sharper edge
    return _blend_color(face, opacity, rng.uniform(0.2, 1, 3) * rng.uniform(20, 220))


def draw_stamp(face: AlignedFace, rng: np.random.Generator) -> AlignedFace:
    """Draw two rings and lettering across the lower part of the photo."""
    center = rng.uniform((20, 170), (CROP_SIZE - 20, CROP_SIZE))
    radius = rng.uniform(45, 95)
    ring_mask = _draw_line_mask([center + radius * _UNIT_CIRCLE, center + 0.75 * radius * _UNIT_CIRCLE], thickness=2)
    text = "".join(rng.choice(list(string.ascii_uppercase), 6))
    text_mask = np.zeros((CROP_SIZE, CROP_SIZE), np.uint8)
    cv2.putText(text_mask, text, (int(center[0] - 45), int(center[1])), cv2.FONT_HERSHEY_SIMPLEX, 0.8, 255, 2)
    opacity = np.maximum(ring_mask, text_mask / np.float32(255)) * rng.uniform(0.4, 0.9)
    return _blend_color(face, opacity, rng.uniform(0, 150, 3))


def draw_hologram(face: AlignedFace, rng: np.random.Generator) -> AlignedFace:
    """Draw the wavy lines of a security laminate, in a color gradient."""
    spacing = rng.uniform(10, 36)
    amplitude = rng.uniform(2, 10)
    pixels_per_radian = rng.uniform(6, 25)
    phase = rng.uniform(0, 7)
    slope = rng.uniform(-0.2, 0.2)
    x = np.linspace(0, CROP_SIZE, 60)
    y = amplitude * np.sin(x / pixels_per_radian + phase) + x * slope
    lines = [np.c_[x, y + offset] for offset in np.arange(-60, CROP_SIZE + 60, spacing)]
    mask = _draw_line_mask(lines, thickness=int(rng.integers(1, 4)))
    colors = cv2.resize(rng.uniform(90, 255, (3, 3, 3)).astype(np.float32), (CROP_SIZE, CROP_SIZE))
    return _blend_color(face, mask * rng.uniform(0.15, 0.5), colors)


def degrade_severely(face: AlignedFace, rng: np.random.Generator) -> AlignedFace:
    """Make `face` unrecognizable by blurring it, or by covering a large part as a mask, sunglasses or a label would."""
    if rng.random() < 0.35:
        return face.with_pixels(cv2.GaussianBlur(face.pixels, (0, 0), rng.uniform(3, 10)))
    top = int(rng.uniform(60, 150))
    left, right = (0, CROP_SIZE) if rng.random() < 0.5 else rng.uniform((30, 140), (116, 226)).astype(int)
    bottom = top + int(rng.uniform(50, 150))
    opacity = np.zeros((CROP_SIZE, CROP_SIZE), np.float32)
    opacity[top:bottom, left:right] = 1
    return _blend_color(face, opacity, rng.uniform(0.6, 1, 3) * rng.uniform(0, 255))


OCCLUSIONS: tuple[Callable[[AlignedFace, np.random.Generator], AlignedFace], ...] = (
    draw_glasses,
    draw_headscarf,
    draw_stamp,
    draw_hologram,
)


def _draw_line_mask(lines: list[np.ndarray], thickness: int) -> np.ndarray:
    """Return an antialiased 256 x 256 mask in 0..1. Each of `lines` is a polyline, points x 2."""
    mask = np.zeros((CROP_SIZE, CROP_SIZE), np.uint8)
    fixed_point_lines = [(line * 2**_SUBPIXEL_BITS).astype(np.int32) for line in lines]
    cv2.polylines(mask, fixed_point_lines, False, 255, thickness, cv2.LINE_AA, _SUBPIXEL_BITS)
    return mask / np.float32(255)


def _blend_color(face: AlignedFace, opacity: np.ndarray, color: np.ndarray) -> AlignedFace:
    alpha = opacity.astype(np.float32)
    overlay = np.full_like(face.pixels, to_uint8(color))
    return face.with_pixels(cv2.blendLinear(overlay, face.pixels, alpha, 1 - alpha))
