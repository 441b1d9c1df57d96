"""Simulate the degradation of a photo by cameras, printers, scanners and JPEG compression."""

import cv2
import numpy as np

from demorphctl.faces.face import decode_jpeg, encode_jpeg, to_uint8

PRINT_SCAN_PROBABILITY = 0.25


def simulate_jpeg_compression(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Compress `pixels` about as strongly as the image on a passport's chip."""
    return _compress_jpeg(pixels, quality=int(rng.integers(35, 80)))


def simulate_print_scan(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply grain, the blur of ink and optics, and a printer's tone curve to `pixels`."""
    pixels = _add_noise(pixels, rng.uniform(4, 12), rng)
    pixels = _blur_image(pixels, rng.uniform(0.7, 1.3))
    return jitter_tone(pixels, rng)


def simulate_recapture(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply another camera's tone curve, blur and noise to `pixels`, under other illumination."""
    height, width = pixels.shape[:2]
    corner_gains = np.exp(rng.normal(0, 0.08, (2, 2, 1))).repeat(3, 2).astype(np.float32)
    illumination = cv2.resize(corner_gains, (width, height))
    pixels = cv2.multiply(jitter_tone(pixels, rng), illumination, dtype=cv2.CV_8U)
    pixels = _blur_image(pixels, rng.uniform(0.2, 0.9))
    return _add_noise(pixels, rng.uniform(0.5, 2.5), rng)


def jitter_tone(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply a random gamma, exposure and white balance to `pixels`."""
    gamma = np.exp(rng.normal(0, 0.12))
    log_exposure = rng.normal(0, 0.05)
    log_white_balance = rng.normal(0, 0.025, 3)
    levels = np.linspace(0, 1, 256)[:, None] ** gamma
    tone_curve = 255 * levels * np.exp(log_exposure + log_white_balance)
    return cv2.LUT(pixels, to_uint8(tone_curve)[None])


def simulate_enrolled_portrait(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Degrade `pixels` like a recent submission, or like an old portrait: small, and sometimes monochrome."""
    toned = jitter_tone(pixels, rng)
    if rng.random() < 0.5:
        return simulate_submission(toned, rng)
    scale = rng.uniform(0.45, 0.9)  # an eye distance of 32 to 63 pixels
    reduced = cv2.resize(toned, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    if rng.random() < 0.15:
        reduced = cv2.cvtColor(cv2.cvtColor(reduced, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    height, width = pixels.shape[:2]
    return cv2.resize(_compress_jpeg(reduced, quality=int(rng.integers(60, 95))), (width, height))


def simulate_submission(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Degrade `pixels` like a submitted photo: printed and scanned (25%), or compressed strongly (30%) or lightly."""
    draw = rng.random()
    if draw < PRINT_SCAN_PROBABILITY:
        return simulate_print_scan(pixels, rng)
    if draw < 0.55:
        return simulate_jpeg_compression(pixels, rng)
    return _compress_jpeg(pixels, quality=92)


def _compress_jpeg(pixels: np.ndarray, quality: int) -> np.ndarray:
    return decode_jpeg(encode_jpeg(pixels, quality))


def _blur_image(pixels: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(pixels, (0, 0), sigma)


def _add_noise(pixels: np.ndarray, std: float, rng: np.random.Generator) -> np.ndarray:
    noise = rng.standard_normal(pixels.shape[:2], np.float32) * np.float32(std)
    return cv2.add(pixels, cv2.cvtColor(noise, cv2.COLOR_GRAY2RGB), dtype=cv2.CV_8U)
