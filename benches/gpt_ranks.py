"""Unmodified PyTorch DDP trains a byte-level GPT on Python's own source, under bf16 autocast.

Two processes on one GPU pose as two hosts. Every kernel is deterministic, so the final weights
depend on the network only if it changes a bit. `nccl_bench.py train` runs this, and reads the line
of JSON that it prints. RANK_NETNS means what it does for nccl_ranks.cpp.
"""

import argparse
import hashlib
import json
import os
import sysconfig
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import rig_path  # noqa: F401
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from gpt_sizes import HEAD_WIDTH, Sizes
from nccl_rig import enter_host
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

RANKS = 2
VOCABULARY = 256
LOCAL_STEPS = 5


class Block(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_out = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.attention_in(x).unflatten(-1, (3, -1, HEAD_WIDTH))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        # The fused kernels may add up their gradients in any order.
        with sdpa_kernel(SDPBackend.MATH):
            attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Gpt(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, sizes.width)
        self.positions = nn.Embedding(sizes.context, sizes.width)
        self.blocks = nn.Sequential(*(Block(sizes.width) for _ in range(sizes.layers)))
        self.head = nn.Sequential(nn.LayerNorm(sizes.width), nn.Linear(sizes.width, VOCABULARY))
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.tokens(tokens) + self.positions.weight))


def batches(sizes: Sizes, rank: int, device: torch.device) -> Iterator[Tensor]:
    """Random runs of the text, each a byte longer than the context."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source = bytearray().join(path.read_bytes() for path in sources)
    text = torch.frombuffer(source, dtype=torch.uint8).to(device).long()
    run = torch.arange(sizes.context + 1, device=device)
    generator = torch.Generator(device).manual_seed(1 + rank)
    limit = len(text) - sizes.context
    while True:
        starts = torch.randint(limit, (sizes.batch, 1), generator=generator, device=device)
        yield text[starts + run]


def backward(model: nn.Module, batch: Tensor) -> Tensor:
    """Leaves the batch's gradients in the model, and returns its loss."""
    model.zero_grad()
    with torch.autocast(batch.device.type, torch.bfloat16):
        loss = functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
    loss.backward()
    return loss.detach()


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).cpu()


def raw(tensor: Tensor) -> bytes:
    return bytes(tensor.view(torch.uint8).numpy().tobytes())


def sent_bytes() -> int:
    """What this host's interfaces have sent."""
    rows = Path("/proc/thread-self/net/dev").read_text().splitlines()[2:]
    return sum(int(row.partition(":")[2].split()[8]) for row in rows)


def settled_time(device: torch.device) -> float:
    """The time, once the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def dump(model: nn.Module, rank: int, folder: Path) -> None:
    """Writes this rank's gradients as DDP sends them, and its shard of the weights as FSDP does."""
    gradients = flat(weight.grad for weight in model.parameters()) / RANKS
    shard = flat(model.parameters()).bfloat16().chunk(RANKS)[rank]
    for name, tensor in ((f"gradients/{rank}.fp32", gradients), (f"weights/{rank}.bf16", shard)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(raw(tensor))


def join(rank: int, store: str, on_cpu: bool) -> torch.device:
    if prefix := os.environ.get("RANK_NETNS"):
        enter_host(f"{prefix}{rank}")
    os.environ["NCCL_HOSTID"] = f"host{rank}"
    # cuBLAS is deterministic only with a fixed workspace.
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    if not on_cpu:
        torch.cuda.set_device(0)
    backend = "gloo" if on_cpu else "nccl"
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=RANKS)
    return torch.device("cpu" if on_cpu else "cuda:0")


def train(rank: int, store: str, options: argparse.Namespace) -> None:
    sizes, device = Sizes.from_options(options), join(rank, store, options.cpu)
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Gpt(sizes).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    text = batches(sizes, rank, device)

    def run(steps: int) -> tuple[float, float]:
        """The seconds that each step took, and the last one's loss."""
        start = settled_time(device)
        for _ in range(steps):
            loss = backward(model, next(text))
            optimizer.step()
        return (settled_time(device) - start) / steps, loss.item()

    run(sizes.warmup)
    sent_before = sent_bytes()
    step_seconds, loss = run(sizes.steps)
    sent = sent_bytes() - sent_before

    weights = flat(model.parameters())
    assert weights.isfinite().all(), "the training diverged"
    digest = hashlib.sha256(raw(weights)).hexdigest()[:16]
    digests = [""] * RANKS
    dist.all_gather_object(digests, digest)
    assert digests == [digest] * RANKS, "the ranks ended with different weights"

    with model.no_sync():
        if options.dump:
            backward(model, next(text))
            dump(model, rank, options.dump)
        local_step_seconds, _ = run(LOCAL_STEPS)
    if rank == 0:
        result = {
            "parameters": len(weights),
            "step_seconds": step_seconds,
            "local_step_seconds": local_step_seconds,
            "sent_bytes_a_step": sent / sizes.steps,
            "loss": loss,
            "weights": digest,
        }
        print(f"trained {json.dumps(result)}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    Sizes.add_options(parser)
    parser.add_argument("--dump", type=Path, help="write gradients/ and weights/ in this folder")
    parser.add_argument("--cpu", action="store_true", help="use Gloo, to make a dump with no GPU")
    with tempfile.TemporaryDirectory() as scratch:
        mp.spawn(train, args=(f"{scratch}/store", parser.parse_args()), nprocs=RANKS)
