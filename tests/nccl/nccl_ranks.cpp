// Runs real NCCL across several "hosts" on one GPU, so that every byte crosses the net transport.
//
// Each rank is a thread with its own private copy of libnccl and its own NCCL_HOSTID. The ranks share
// one CUDA context, so their kernels run side by side; separate processes would be time-sliced.
// Every result is checked, element by element, before and after it is timed. nccl_rig.py builds
// and runs this; by hand:
//
//   nvcc -std=c++17 -O3 -o nccl_ranks nccl_ranks.cpp -ldl
//   NCCL_SOCKET_IFNAME=lo [NCCL_NET_PLUGIN=/path/to.so NCCL_NET=name] ./nccl_ranks LIBNCCL RANKS OPS SIZES
//   ./nccl_ranks /path/to/libnccl.so.2 2 allreduce,alltoall 8,65536,67108864
//
// Give NCCL_NET_PLUGIN as a path: each rank then loads its own copy, as separate hosts would.
// RANK_DATA=kind or folder chooses what is sent, as README.md lists. The default does not compress.
// RANK_NETNS=prefix puts rank N into the network namespace /var/run/netns/<prefix>N.
// RANK_CORES=n confines each rank, with every thread that it starts, to n cores of its own.
// RANK_WITHOUT_RDMA=1 gives the last rank NCCL_IB_DISABLE=1.
// RANK_UNTIMED=1 only checks.
// RANK_ITERATIONS=n times at most n operations in a row.
// RANK_TURNS=1 loads and then waits. Each line of input, "OPS SIZES", runs on a new communicator.
// RANK_LOOP=folder checks one operation over and over, as benches/nccl_failover.py directs.
#include <cuda_runtime.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <future>
#include <iostream>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "nccl_data.h"
#include "nccl_operations.h"

namespace {

// The path of a copy that loads apart from every other. It is in memory because NCCL is hundreds of
// megabytes, and a copy on disk would be written back in mid-measurement.
std::string privateCopy(const std::filesystem::path& library) {
  int from = open(library.c_str(), O_RDONLY), to = memfd_create(library.filename().c_str(), 0);
  if (from < 0) perror(library.c_str());
  CHECK(from < 0 || to < 0);
  while (ssize_t copied = sendfile(to, from, nullptr, 1 << 30)) CHECK(copied < 0);
  close(from);
  return "/proc/self/fd/" + std::to_string(to);
}

std::vector<int> allowedCores() {
  cpu_set_t set;
  CHECK(sched_getaffinity(0, sizeof set, &set));
  std::vector<int> cores;
  for (int core = 0; core < CPU_SETSIZE; core++)
    if (CPU_ISSET(core, &set)) cores.push_back(core);
  return cores;
}

// Moves the calling thread to the rank's network and cores, which the threads it starts inherit.
void enterHost(int rank) {
  if (const char* prefix = getenv("RANK_NETNS")) {
    auto path = "/var/run/netns/" + std::string(prefix) + std::to_string(rank);
    int fd = open(path.c_str(), O_RDONLY);
    CHECK(setns(fd, CLONE_NEWNET));
    close(fd);
  }
  if (const char* limit = getenv("RANK_CORES")) {
    static const std::vector<int> cores = allowedCores();
    int share = atoi(limit);
    if (share < 1 || size_t(rank + 1) * share > cores.size()) {
      fprintf(stderr, "RANK_CORES=%s: %zu cores leave no such share for rank %d\n", limit,
              cores.size(), rank);
      _exit(2);
    }
    cpu_set_t set;
    CPU_ZERO(&set);
    for (int i = 0; i < share; i++) CPU_SET(cores[rank * share + i], &set);
    CHECK(sched_setaffinity(0, sizeof set, &set));
  }
}

std::vector<std::string> split(const std::string& list) {
  std::vector<std::string> items;
  std::stringstream in(list);
  for (std::string item; std::getline(in, item, ',');) items.push_back(item);
  return items;
}

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double cpuSeconds() {
  rusage u;
  getrusage(RUSAGE_SELF, &u);
  return u.ru_utime.tv_sec + u.ru_stime.tv_sec + 1e-6 * (u.ru_utime.tv_usec + u.ru_stime.tv_usec);
}

struct Rank {
  Nccl nccl;
  int rank, ranks;
  pthread_barrier_t* barrier;
  const Data* data;
  void *firstComm = nullptr, *comm = nullptr;
  cudaStream_t stream = nullptr;
  char *in = nullptr, *out = nullptr, *host = nullptr;

  void meet() { pthread_barrier_wait(barrier); }

  void wait() {
    while (cudaStreamQuery(stream) == cudaErrorNotReady) {
      int error = 0;
      CHECK(nccl.asyncError(comm, &error));
      CHECK(error);
      usleep(20);
    }
    CHECK(cudaStreamSynchronize(stream));
  }

  void verify(const Operation& op, uint32_t salt) {
    data->fill(host, op.count, rank, salt);
    CHECK(cudaMemcpyAsync(in, host, op.bytes(), cudaMemcpyHostToDevice, stream));
    CHECK(cudaMemsetAsync(out, 0xff, op.bytes(), stream));
    wait();
    meet();
    op.launch(nccl, in, out, comm, stream);
    wait();
    meet();
    CHECK(cudaMemcpyAsync(host, out, op.bytes(), cudaMemcpyDeviceToHost, stream));
    wait();
    for (const Expected& part : op.results())
      if (!data->check(host, part, rank, salt)) _exit(1);
  }

  // Seconds for each of `iterations` operations in a row, until the slowest rank has finished.
  double round(const Operation& op, int iterations) {
    meet();
    double start = now();
    for (int i = 0; i < iterations; i++) op.launch(nccl, in, out, comm, stream);
    wait();
    meet();
    return (now() - start) / iterations;
  }

  void loop(const Operation& op, const std::filesystem::path& folder) {
    // Rank 0 writes it between two meetings, and all read it after the second.
    static bool stop = false;
    std::ofstream steps;
    if (rank == 0) steps.open(folder / "steps");
    while (!std::filesystem::exists(folder / "go")) usleep(10000);
    for (uint32_t salt = 2; !stop; salt++) {
      verify(op, salt);
      meet();
      if (rank == 0) {
        steps << std::fixed << now() << std::endl;
        stop = std::filesystem::exists(folder / "stop");
      }
      meet();
    }
  }

  void measure(const std::string& name, size_t bytes) {
    Operation op(name, bytes, data->type(), rank, ranks);
    int iterations = std::clamp<size_t>((128u << 20) / op.bytes(), 2, 100);
    // On a long path a hundred would take seconds.
    if (const char* most = getenv("RANK_ITERATIONS")) iterations = std::min(iterations, atoi(most));
    verify(op, 1);
    if (const char* folder = getenv("RANK_LOOP")) return loop(op, folder);
    if (getenv("RANK_UNTIMED")) {
      // Enough to go twice round NCCL's eight slots.
      round(op, std::min(iterations, 16));
      verify(op, 2);
      meet();
      if (rank == 0) printf("%-13s %10zu B correct\n", name.c_str(), bytes);
      return;
    }
    // A round of small messages lasts milliseconds, so more of them cost little and steady the median.
    std::vector<double> times(bytes <= 64 << 10 ? 15 : 5);
    meet();
    double cpuStart = cpuSeconds(), wallStart = now();
    for (double& time : times) time = round(op, iterations);
    double cores = (cpuSeconds() - cpuStart) / (now() - wallStart) / ranks;
    meet();
    verify(op, 2);
    meet();
    std::sort(times.begin(), times.end());
    double median = times[times.size() / 2];
    if (rank == 0)
      printf("%-13s %10zu B %12.2f us %10.6f GB/s busbw %5.2f cores/rank\n", name.c_str(), bytes,
             median * 1e6, op.busBytes() / median / 1e9, cores);
  }
};

void takeTurn(std::vector<Rank>& all, const std::string& ops, const std::string& sizes) {
  UniqueId id;
  CHECK(all[0].nccl.uniqueId(&id));
  std::vector<std::thread> threads;
  for (Rank& rank : all)
    threads.emplace_back([&] {
      enterHost(rank.rank);
      CHECK(cudaSetDevice(0));
      CHECK(rank.nccl.initRank(&rank.comm, rank.ranks, id, rank.rank));
      for (auto& op : split(ops))
        for (auto& size : split(sizes)) rank.measure(op, std::stoull(size));
      rank.meet();
      CHECK(rank.nccl.destroy(rank.comm));
    });
  for (auto& thread : threads) thread.join();
  printf("all results correct\n");
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 5) return fprintf(stderr, "usage: nccl_ranks LIBNCCL RANKS OPS SIZES\n"), 2;
  if (getenv("NCCL_NET_PLUGIN") && !getenv("NCCL_NET"))
    return fprintf(stderr, "set NCCL_NET to the plugin's name, or NCCL may silently use its own\n"), 2;
  setvbuf(stdout, nullptr, _IOLBF, 0);
  // Lazy loading or connecting would make one rank wait for the context while another's kernel spins.
  setenv("CUDA_MODULE_LOADING", "EAGER", 1);
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
  setenv("NCCL_RUNTIME_CONNECT", "0", 1);
  int ranks = atoi(argv[2]), version = 0;
  if (ranks < 2) return fprintf(stderr, "RANKS must be at least 2\n"), 2;
  double started = now();
  size_t largest = 4 * ranks;
  for (auto& size : split(argv[4])) largest = std::max<size_t>(largest, std::stoull(size));

  const Data data(getenv("RANK_DATA") ? getenv("RANK_DATA") : "random");
  pthread_barrier_t barrier;
  pthread_barrier_init(&barrier, nullptr, ranks);
  std::vector<Rank> all;
  std::string plugin = getenv("NCCL_NET_PLUGIN") ? getenv("NCCL_NET_PLUGIN") : "";
  std::vector<std::future<std::string>> copies;
  for (int r = 0; r < ranks; r++)
    copies.push_back(std::async(std::launch::async, privateCopy, argv[1]));
  UniqueId id;
  for (int r = 0; r < ranks; r++) {
    // A copy of NCCL reads these variables once; a one-rank communicator makes it do so now. It stays
    // open because NCCL 2.28 forgets the plugin when its last communicator closes.
    setenv("NCCL_HOSTID", ("host" + std::to_string(r)).c_str(), 1);
    if (r == ranks - 1 && getenv("RANK_WITHOUT_RDMA")) setenv("NCCL_IB_DISABLE", "1", 1);
    if (plugin.find('/') != std::string::npos)
      setenv("NCCL_NET_PLUGIN", privateCopy(plugin).c_str(), 1);
    enterHost(r);
    Rank rank{Nccl(copies[r].get()), r, ranks, &barrier, &data};
    CHECK(cudaSetDevice(0));
    CHECK(rank.nccl.uniqueId(&id));
    CHECK(rank.nccl.initRank(&rank.firstComm, 1, id, 0));
    CHECK(cudaStreamCreateWithFlags(&rank.stream, cudaStreamNonBlocking));
    CHECK(cudaMalloc(&rank.in, largest));
    CHECK(cudaMalloc(&rank.out, largest));
    CHECK(cudaMallocHost(&rank.host, largest));
    all.push_back(rank);
  }
  enterHost(0);
  CHECK(all[0].nccl.version(&version));
  printf("NCCL %d, %d ranks, network %s, loaded in %.1f s\n", version, ranks,
         getenv("NCCL_NET") ? getenv("NCCL_NET") : "built-in", now() - started);

  if (getenv("RANK_TURNS"))
    for (std::string ops, sizes; std::cin >> ops >> sizes;) takeTurn(all, ops, sizes);
  else
    takeTurn(all, argv[3], argv[4]);
  for (Rank& rank : all) CHECK(rank.nccl.destroy(rank.firstComm));
}
