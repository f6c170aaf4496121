"""Trains the same model on each contender over one shaped link, and compares speed and weights."""

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import rig_path  # noqa: F401
from gpt_sizes import Sizes
from nccl_results import DEFAULT_SOCKET, markdown
from nccl_rig import Environment, hosts, run

SCRIPT = Path(__file__).resolve().with_name("gpt_ranks.py")
RESULT = re.compile(r"trained (\{.*\})")


@dataclass(frozen=True)
class Training:
    """What gpt_ranks.py prints."""

    parameters: int
    step_seconds: float
    # With no exchange of gradients: the least that any network could make of a step.
    local_step_seconds: float
    # By the first host, at its interface.
    sent_bytes_a_step: float
    loss: float
    weights: str

    def cells(self, socket: "Training | None") -> list[str]:
        return [
            f"{1 / self.step_seconds:.2f}",
            f"{socket.step_seconds / self.step_seconds:.2f}x" if socket else "-",
            f"{self.step_seconds * 1e3:.1f} ms",
            f"{self.local_step_seconds * 1e3:.1f} ms",
            f"{self.sent_bytes_a_step / 1e6:.1f} MB",
            f"{self.sent_bytes_a_step * 8e-9 / self.step_seconds:.2f} Gbit/s",
            f"{self.loss:.4f}",
            self.weights,
        ]


def table(trainings: dict[str, Training]) -> str:
    speed = ["Steps a second", "vs socket", "Step", "With no exchange"]
    head = ["Contender", *speed, "Sent a step", "On the wire", "Loss", "Weights"]
    socket = trainings.get(DEFAULT_SOCKET)
    return markdown(head, [[name, *each.cells(socket)] for name, each in trainings.items()])


def train(
    contenders: dict[str, Environment],
    sizes: Sizes,
    rate: str,
    extra: Environment,
    dump: Path | None,
    timeout: float,
) -> bool:
    """Whether every contender finished, and all with the same weights."""
    trainings: dict[str, Training] = {}
    with hosts(2, [rate]) as network:
        for name, settings in contenders.items():
            dumping = [f"--dump={dump}"] if dump and not trainings else []
            command = [sys.executable, str(SCRIPT), *sizes.arguments(), *dumping]
            outcome = run(command, network | {"LOCAL_WORLD_SIZE": "2"} | extra | settings, timeout)
            if outcome.failure or not (result := RESULT.search(outcome.output)):
                print(f"FAIL  {name}: {outcome.failure or 'no result'}\n{outcome.tail()}")
                continue
            trainings[name] = Training(**json.loads(result[1]))
            print(f"{name}: {outcome.seconds:.1f} s")
    if not trainings:
        return False
    millions = next(iter(trainings.values())).parameters / 1e6
    print(f"\nDDP under bf16 autocast on Python's source: {sizes}")
    print(f"{millions:.1f} million parameters; 2 ranks, rails: {rate}\n\n{table(trainings)}\n")
    are_identical = len({each.weights for each in trainings.values()}) == 1
    if not are_identical:
        print("FAIL  the final weights differ")
    elif len(trainings) > 1:
        print("The final weights are bit-identical.")
    return are_identical and len(trainings) == len(contenders)
