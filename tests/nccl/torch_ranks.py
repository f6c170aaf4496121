"""Unmodified PyTorch DDP, a process for each "host" on one GPU, so every byte crosses the network.

    NCCL_SOCKET_IFNAME=lo [NCCL_NET_PLUGIN=/path/to.so NCCL_NET=name] python3 torch_ranks.py [RANKS]

Processes are time-sliced on one GPU: this shows correctness only. nccl_ranks.cpp measures speed.
RANK_NETNS, RANK_LOOP and RANK_WITHOUT_RDMA mean what they do there. RANK_UNPLUG names the `state`
file of a port of the software NIC, whose cable is pulled in mid-training.
"""

import copy
import hashlib
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from nccl_rig import enter_host


def checked_step(
    model: torch.nn.Module, twin: torch.nn.Module, optimizer: torch.optim.Optimizer
) -> None:
    """Trains on one batch, and compares DDP's gradients with ones that crossed no network."""
    batches = [torch.randn(64, 512, device="cuda") for _ in range(dist.get_world_size())]
    optimizer.zero_grad()
    own = batches[dist.get_rank()]
    torch.nn.functional.mse_loss(model(own), own).backward()
    twin.load_state_dict(model.module.state_dict())
    twin.zero_grad()
    for batch in batches:
        (torch.nn.functional.mse_loss(twin(batch), batch) / len(batches)).backward()
    for reduced, local in zip(model.parameters(), twin.parameters(), strict=True):
        tolerance = 1e-4 * local.grad.abs().max().item()
        torch.testing.assert_close(reduced.grad, local.grad, rtol=0, atol=tolerance)
    optimizer.step()


def loop(model: torch.nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    twin = copy.deepcopy(model.module)
    # Every rank draws every rank's batch.
    torch.manual_seed(1)
    checked_step(model, twin, optimizer)
    stop = torch.zeros(1, device="cuda")
    with open(folder / "steps" if dist.get_rank() == 0 else os.devnull, "w") as steps:
        while not (folder / "go").exists():
            time.sleep(0.01)
        while not stop.item():
            checked_step(model, twin, optimizer)
            print(time.monotonic(), file=steps, flush=True)
            dist.all_reduce(stop.fill_(float((folder / "stop").exists())))


def join(rank: int, ranks: int, store: str) -> None:
    """Makes this process a host, and a member of the default group."""
    if prefix := os.environ.get("RANK_NETNS"):
        enter_host(f"{prefix}{rank}")
    os.environ["NCCL_HOSTID"] = f"host{rank}"
    if rank == ranks - 1 and "RANK_WITHOUT_RDMA" in os.environ:
        os.environ["NCCL_IB_DISABLE"] = "1"
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", init_method=f"file://{store}", rank=rank, world_size=ranks)


def train(rank: int, ranks: int, store: str) -> None:
    join(rank, ranks, store)
    torch.manual_seed(0)
    layers = [torch.nn.Linear(512, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 512)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(1 + rank)
    start = time.perf_counter()
    for step in range(20):
        if step == 5 and rank == 0 and (state := os.environ.get("RANK_UNPLUG")):
            # A running card must not find the file empty.
            draft = Path(f"{state}.draft")
            draft.write_text("1: DOWN\n")
            draft.replace(state)
        batch = torch.randn(64, 512, device="cuda")
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
    if folder := os.environ.get("RANK_LOOP"):
        loop(model, optimizer, Path(folder))
    weights = torch.cat([p.detach().flatten() for p in model.parameters()])
    gathered = [torch.empty_like(weights) for _ in range(ranks)]
    dist.all_gather(gathered, weights)
    assert all(torch.equal(weights, other) for other in gathered), "ranks diverged"
    if rank == 0:
        digest = hashlib.sha256(weights.cpu().numpy().tobytes()).hexdigest()[:16]
        print(f"weights {digest} on {ranks} ranks in {time.perf_counter() - start:.2f} s")
    dist.destroy_process_group()


def spawn(work: Callable[[int, int, str], None]) -> None:
    """Runs `work` on as many ranks as the command line asks for."""
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 2
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(work, args=(count, f"{folder}/store"), nprocs=count)


if __name__ == "__main__":
    spawn(train)
