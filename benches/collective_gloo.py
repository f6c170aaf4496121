"""Times Gloo's float all-reduce under torchrun.

For each argument DEVICE:BYTES:ITERATIONS, prints the device, the bytes and microseconds.
"""

import sys
import time

import torch
import torch.distributed as dist


def repeat(data: torch.Tensor, times: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(times):
        dist.all_reduce(data)
    if data.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    dist.init_process_group("gloo")
    for argument in sys.argv[1:]:
        device, size, count = argument.split(":")
        data = torch.ones(int(size) // 4, device=device)
        repeat(data, int(count) // 4)
        seconds = repeat(data, int(count))
        if dist.get_rank() == 0:
            print(device, size, seconds / int(count) * 1e6)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
