"""What a margin costs on recurrent networks, in plain passes, beside resnet_2b. On one thread.

Usage: python benchmarks/recurrent_cost.py [SHARED]

A plain pass is ONNX Runtime's time for a row, in a batch of 64. The networks are trained here, on
MNIST digits read as 28 steps of 28 values. The last four columns are in plain passes.
Exits 1 if `standard` misses the target on one.
"""

import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from calibration.inputs.problem import Problem, load_problem
from calibration.margins.threats.threat_model import ThreatModel
from calibration.running.measure import attack_tasks, measure_by_attack
from calibration.running.work import working
from rig import RESNET, shared, timed, use_cores

MOST_RATIO = 2
ROWS = 512
BATCH_ROWS = 64
HIDDEN = 64
TRAINING_STEPS = 400
LAYERS: dict[str, Callable[[], torch.nn.Module]] = {
    "LSTM": lambda: nn.LSTM(28, HIDDEN, batch_first=True),
    "GRU": lambda: nn.GRU(28, HIDDEN, batch_first=True),
    "RNN": lambda: nn.RNN(28, HIDDEN, batch_first=True),
    "2 BiLSTM": lambda: nn.LSTM(28, HIDDEN // 2, 2, batch_first=True, bidirectional=True),
}


class Reader(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer
        self.head = nn.Linear(HIDDEN, 10)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.layer(x)[0][:, -1])
        return logits


def trained(layer: nn.Module, x: Tensor, y: Tensor, path: Path) -> Path:
    network = Reader(layer)
    optimiser = torch.optim.Adam(network.parameters(), 5e-3)
    for index in torch.randint(len(x), (TRAINING_STEPS, BATCH_ROWS)):
        optimiser.zero_grad()
        torch.autograd.backward(nn.functional.cross_entropy(network(x[index]), y[index]))
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimiser.step()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network.eval(), (x[:1],), path, dynamo=False)
    return path


def passes(name: str, problem: Problem) -> float:
    threat = ThreatModel.of("linf", problem.preprocessing)
    batches = np.split(problem.rows(slice(None)), ROWS // BATCH_ROWS)

    def run() -> None:
        for batch in batches:
            problem.classifier.model_logits(batch)

    rows = torch.tensor(problem.rows(slice(None)))
    weights = torch.ones(ROWS, problem.classifier.classes)
    times = [
        (timed(run)[1], timed(problem.classifier.gradient, rows, weights)[1]) for _ in range(7)
    ]
    plain, gradient = np.median(times, axis=0)
    with working(problem) as work:
        fast, attack = (
            timed(work.run, attack_tasks(work, threat, effort, 0)[0], np.arange(ROWS))[1] / plain
            for effort in ("fast", "standard")
        )
        # It has the attack's results, and adds the check for gradient masking.
        standard = attack + timed(measure_by_attack, work, threat, "standard")[1] / plain
    figures = f"{gradient / plain:9.1f} {fast:5.0f} {attack:9.0f} {standard:14.0f}"
    print(f"{name:10} {problem.accuracy:8.1%} {1e6 * plain / ROWS:10.1f} {figures}", flush=True)
    return float(standard)


def main(folder: Path) -> bool:
    print("model      accuracy  µs a pass  gradient  fast  standard  and its check")
    model, data = shared("models/resnet_2b.onnx"), shared("data/cifar10_test.npz")
    most = MOST_RATIO * passes("resnet_2b", load_problem(model, data, limit=ROWS, **RESNET))
    mnist = np.load(shared("data/mnist_test.npz"))
    x = torch.tensor(mnist["x"].reshape(-1, 28, 28) / 255, dtype=torch.float32)
    y = torch.tensor(mnist["y"], dtype=torch.int64)
    np.savez(folder / "data.npz", x=x[:ROWS], y=y[:ROWS])
    met = True
    for name, layer in LAYERS.items():
        torch.manual_seed(0)
        model = trained(layer(), x[ROWS:], y[ROWS:], folder / f"{name}.onnx")
        met &= passes(name, load_problem(model, folder / "data.npz", bounds=(0, 1))) <= most
    return met


if __name__ == "__main__":
    torch.set_num_threads(use_cores(1))
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(Path(scratch)) else 1)
