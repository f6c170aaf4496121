"""A rank of `train-on-gpu`: ordinary DDP, then a look at what Weft says that it carried."""

import json
import os
import subprocess
import time

import torch
import torch.distributed as dist

STEPS = 10


def counted_bytes() -> tuple[int, int]:
    """What this process has sent and received through Weft."""
    # Counters are published twice a second.
    time.sleep(1.2)
    engines = json.loads(subprocess.check_output(["weft", "metrics", "--json"]))["engines"]
    peers = [peer for engine in engines if engine["pid"] == os.getpid() for peer in engine["peers"]]
    sent, received = (sum(p[way]["message_bytes"] for p in peers) for way in ("send", "receive"))
    return sent, received


def main() -> None:
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    rank = dist.get_rank()
    layers = [torch.nn.Linear(512, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 512)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    # Each rank has its own data, so only exchanged gradients keep the weights equal.
    torch.manual_seed(rank)
    batch = torch.randn(64, 512, device="cuda")

    torch.cuda.synchronize()
    before = counted_bytes()
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(batch), batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    sent, received = (now - then for now, then in zip(counted_bytes(), before, strict=True))

    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    gathered = [torch.empty_like(weights) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, weights)
    gradients = STEPS * weights.numel() * weights.element_size()
    print(
        f"rank {rank}: loss {losses[0]:.3f} to {losses[-1]:.3f}; {gradients} bytes of gradients; "
        f"Weft sent {sent} and received {received}"
    )
    assert all(torch.equal(weights, other) for other in gathered), "the ranks diverged"
    assert losses[-1] < losses[0], "the model did not learn"
    # Between two ranks an all-reduce moves its size each way, or twice that under NCCL's LL.
    assert all(gradients <= moved < 2.1 * gradients for moved in (sent, received))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
