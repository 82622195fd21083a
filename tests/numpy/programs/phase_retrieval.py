"""A complex image, from the sizes of its Fourier transform through several masks."""

import gradwire.numpy as np


def intensities(image, masks):
    field = np.pad(masks * image, [(0, 0), (2, 2), (3, 3)])
    return np.abs(np.fft.fftshift(np.fft.fft2(field, norm="ortho"), axes=(1, 2))) ** 2


def loss(image, masks, measured):
    misfit = np.sqrt(intensities(image, masks)) - np.sqrt(measured)
    roughness = sum(np.abs(np.diff(image, axis=axis)).sum() for axis in (0, 1))
    return np.linalg.norm(misfit) ** 2 + 0.01 * roughness + 0.001 * np.angle(image).var()


def problem(rng):
    guess, truth = rng.normal(size=(2, 8, 20)).view(complex)
    masks = np.exp(2j * np.pi * rng.random((3, 8, 10)))
    return guess, masks, intensities(truth, masks)
