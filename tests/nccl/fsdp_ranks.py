"""Unmodified PyTorch FSDP, a process for each "host" on one GPU. It runs as torch_ranks.py does.

Each step's loss, and the weights at the end, are compared with those of a twin that is not sharded
and trains on every rank's batch.
"""

import copy
import hashlib

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch_ranks import join, spawn

STEPS = 10


def loss_on(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.mse_loss(model(batch), batch)


def train(rank: int, ranks: int, store: str) -> None:
    join(rank, ranks, store)
    torch.manual_seed(0)
    # A smooth activation, since at ReLU's kink a rounding error becomes a different gradient.
    layers = [torch.nn.Linear(512, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 512)]
    model = torch.nn.Sequential(*layers).cuda()
    twin = copy.deepcopy(model)
    for module in (model[0], model[2], model):
        fully_shard(module)
    optimizers = [torch.optim.SGD(own.parameters(), lr=10) for own in (model, twin)]
    losses = []
    for _ in range(STEPS):
        batches = torch.randn(ranks, 64, 512, device="cuda")
        own, expected = loss_on(model, batches[rank]), loss_on(twin, batches)
        for loss, optimizer in zip((own, expected), optimizers, strict=True):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        total = own.detach().clone()
        dist.all_reduce(total)
        losses.append(total.item() / ranks)
        torch.testing.assert_close(losses[-1], expected.item(), rtol=1e-4, atol=0)
    assert losses[-1] < losses[0], "the loss did not fall"
    weights = torch.cat([shard.full_tensor().detach().flatten() for shard in model.parameters()])
    expected = torch.cat([whole.detach().flatten() for whole in twin.parameters()])
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)
    if rank == 0:
        digest = hashlib.sha256(weights.cpu().numpy().tobytes()).hexdigest()[:16]
        print(f"weights {digest} and loss {losses[-1]:.7f} on {ranks} ranks")
    dist.destroy_process_group()


if __name__ == "__main__":
    spawn(train)
