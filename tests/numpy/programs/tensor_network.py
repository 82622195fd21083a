"""The free energy of an Ising lattice by the tensor renormalisation group, which truncates SVDs at each scale."""

import gradwire.numpy as np
from gradwire.scipy.linalg import sqrtm


def halves(matrix, bond):
    u, s, vh = np.linalg.svd(matrix)
    kept = min(bond, int(np.sum(s > 1e-10 * s[0])))
    root = np.sqrt(s[:kept])
    return u[:, :kept] * root, root[:, None] * vh[:kept]


def loss(couplings, bond, scales):
    across, down = (sqrtm(np.exp(np.array([[k, -k], [-k, k]]))) for k in couplings[:2])
    field = np.exp(couplings[2] * np.array([1, -1]))
    tensor = np.einsum("s,su,sl,sd,sr->uldr", field, down, across, down, across)
    log_z = 0.0
    for scale in range(scales):
        size = np.abs(tensor).max()
        tensor = tensor / size
        log_z += np.log(size) / 2**scale
        u, left, d, r = tensor.shape
        a, b = halves(tensor.reshape(u * left, d * r), bond)
        c, e = halves(tensor.transpose(0, 3, 2, 1).reshape(u * r, d * left), bond)
        pieces = b.reshape(-1, d, r), e.reshape(-1, d, left), a.reshape(u, left, -1), c.reshape(u, r, -1)
        tensor = np.einsum("awx,dyx,yzc,wzb->abcd", *pieces)
    return -(log_z + np.log(np.trace(np.trace(tensor, axis1=0, axis2=2))) / 2**scales)


def problem(rng):
    return np.array([0.42, 0.35, 0.1]), 3, 3
