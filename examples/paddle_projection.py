"""In Paddle: the 8 orthogonal directions that keep most of the digits' variance, with QR's gradient from a server."""

import paddle
from sklearn.datasets import load_digits

import gradwire.paddle
import gradwire_server

covariance = paddle.linalg.cov(paddle.to_tensor(load_digits().data, "float32"), rowvar=False)
covariance /= covariance.trace()

paddle.seed(0)
weights = paddle.create_parameter([64, 8], "float32", default_initializer=paddle.nn.initializer.Orthogonal())
optimiser = paddle.optimizer.SGD(2.5, [weights])

with gradwire_server.embedded() as server, gradwire.Client(server.address) as client:
    ops = gradwire.paddle.Ops(client)
    for _ in range(500):
        q, _ = ops.qr(weights)
        kept = (q.T @ covariance @ q).trace()
        (-kept).backward()
        optimiser.step()
        optimiser.clear_grad()

print(f"variance kept  {float(kept):.3%}")
print(f"optimum        {float(paddle.linalg.eigvalsh(covariance)[-8:].sum()):.3%}")
