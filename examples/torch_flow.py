"""A normalising flow on scikit-learn's digits, in PyTorch, with the gradients of inv and qr from a server.

The model knows nothing of gradwire. `--local` trains it with PyTorch's own gradients, to the same losses.
"""

import contextlib
import math
import sys

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import gradwire.torch
import gradwire_server

PIXELS, STEPS, BATCH = 64, 150, 256


class Mix(nn.Module):
    """An invertible linear layer. Its weight is the map that samples, so a likelihood needs the inverse."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.orthogonal_(torch.empty(PIXELS, PIXELS)))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        log_det = torch.linalg.qr(self.weight).R.diagonal().abs().log().sum()
        return x @ torch.linalg.inv(self.weight), -log_det


class Coupling(nn.Module):
    """Scales and shifts one half of the pixels by a function of the other."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(PIXELS // 2, 64), nn.Tanh(), nn.Linear(64, PIXELS))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        kept, moved = x.chunk(2, dim=1)
        log_scale, shift = self.net(kept).chunk(2, dim=1)
        return torch.cat([kept, moved * log_scale.exp() + shift], dim=1), log_scale.sum(dim=1)


def nats_per_pixel(layers: nn.ModuleList, x: Tensor) -> Tensor:
    log_likelihood = torch.zeros(len(x))
    for layer in layers:
        x, log_det = layer(x)
        log_likelihood = log_likelihood + log_det
    return (x.square() + math.log(2 * math.pi)).mean() / 2 - log_likelihood.mean() / PIXELS


def train(client: gradwire.Client | None) -> list[float]:
    torch.manual_seed(0)
    images = torch.tensor(load_digits().data, dtype=torch.float32)
    layers = nn.ModuleList([Mix(), Coupling(), Mix(), Coupling()])
    optimiser = torch.optim.SGD(layers.parameters(), lr=0.1, momentum=0.9)
    losses = []
    for _ in range(STEPS):
        # Noise spreads each of the 17 grey levels over an interval, so that the data have a density.
        batch = (images[torch.randint(len(images), (BATCH,))] + torch.rand(BATCH, PIXELS)) / 4 - 1
        with gradwire.torch.offload(client) if client else contextlib.nullcontext():
            loss = nats_per_pixel(layers, batch)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    if "--local" in sys.argv:
        curve = train(None)
    else:
        with gradwire_server.embedded() as server, gradwire.Client(server.address) as client:
            curve = train(client)
    for step in [*range(0, STEPS, 25), STEPS - 1]:
        print(f"step {step:3}  {curve[step]:.4f} nats per pixel")
