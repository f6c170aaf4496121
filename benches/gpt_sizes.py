"""The sizes of the training benchmark, for the command lines on both sides of it."""

import argparse
from dataclasses import asdict, dataclass, field, fields

import rig_path  # noqa: F401
from nccl_options import positive

HEAD_WIDTH = 64


@dataclass(frozen=True)
class Sizes:
    layers: int = field(default=6, metadata={"help": "transformer blocks"})
    heads: int = field(default=8, metadata={"help": f"each adds {HEAD_WIDTH} to the model's width"})
    context: int = field(default=256, metadata={"help": "bytes in a sequence"})
    batch: int = field(default=16, metadata={"help": "sequences for each rank in a step"})
    warmup: int = field(default=5, metadata={"help": "steps before the timing starts"})
    steps: int = field(default=40, metadata={"help": "timed steps"})

    @property
    def width(self) -> int:
        return self.heads * HEAD_WIDTH

    @staticmethod
    def add_options(parser: argparse.ArgumentParser) -> None:
        for size in fields(Sizes):
            summary = f"{size.metadata['help']} (default: %(default)s)"
            parser.add_argument(f"--{size.name}", type=positive, default=size.default, help=summary)

    @staticmethod
    def from_options(options: argparse.Namespace) -> "Sizes":
        return Sizes(**{size.name: getattr(options, size.name) for size in fields(Sizes)})

    def arguments(self) -> list[str]:
        return [f"--{name}={value}" for name, value in asdict(self).items()]

    def __str__(self) -> str:
        return (
            f"a GPT of {self.layers} layers and width {self.width}, "
            f"{self.batch} sequences of {self.context} bytes a rank, {self.steps} timed steps"
        )
