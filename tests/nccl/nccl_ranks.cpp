// Runs real NCCL across several "hosts" on one GPU, so that every byte crosses the net transport.
//
// Each rank is a thread with its own private copy of libnccl and its own NCCL_HOSTID. The ranks share
// one CUDA context, so their kernels run side by side; separate processes would be time-sliced.
// Each case is checked, element by element, before it is timed and at its last timed operation.
// nccl_rig.py builds and runs this; by hand:
//
//   nvcc -std=c++17 -O3 -Xcompiler -march=native -o nccl_ranks nccl_ranks.cpp -ldl
//   NCCL_SOCKET_IFNAME=lo [NCCL_NET_PLUGIN=/path/to.so NCCL_NET=name] ./nccl_ranks LIBNCCL RANKS OPS SIZES
//   ./nccl_ranks /path/to/libnccl.so.2 2 allreduce,alltoall 8,65536,67108864
//
// Give NCCL_NET_PLUGIN as a path: each rank then loads its own copy, as separate hosts would.
// RANK_DATA=kind or folder chooses what is sent, as README.md lists. The default does not compress.
// RANK_PER_HOST=n puts n ranks on each host, which needs NCCL_MULTI_RANK_GPU_ENABLE=1.
// RANK_NETNS=prefix puts host N into the network namespace /var/run/netns/<prefix>N.
// RANK_CORES=n confines each rank, with every thread that it starts, to n cores of its own.
// RANK_WITHOUT_RDMA=1 gives the last rank NCCL_IB_DISABLE=1.
// RANK_UNTIMED=1 only checks.
// RANK_MILLISECONDS=n times each case for that long (100), and for at least three batches.
// RANK_ITERATIONS=n makes each batch n operations, however long they take.
// RANK_TURNS=1 loads and then waits. Each line of input, "OPS SIZES", runs on a new communicator.
// RANK_NO_TEARDOWN=1 keeps one communicator for all turns, and exits without destroying it.
// RANK_LOOP=folder checks one operation over and over, as benches/nccl_failover.py directs.
#include <cuda_runtime.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <future>
#include <iostream>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "nccl_data.h"
#include "nccl_operations.h"
#include "nccl_rank.h"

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

int positiveSetting(const char* name, int unset) {
  const char* text = getenv(name);
  if (!text) return unset;
  char* end;
  long value = strtol(text, &end, 10);
  if (*end || value < 1 || value > INT_MAX) {
    fprintf(stderr, "%s=%s is not a whole number above zero\n", name, text);
    _exit(2);
  }
  return value;
}

int hostOf(int rank) { return rank / positiveSetting("RANK_PER_HOST", 1); }

// Moves the calling thread to the rank's network and cores, which the threads it starts inherit.
void enterHost(int rank) {
  if (const char* prefix = getenv("RANK_NETNS")) {
    auto path = "/var/run/netns/" + std::string(prefix) + std::to_string(hostOf(rank));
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

// Runs `work` for all ranks at once, each on its host.
template <class Work> void onEach(std::vector<Rank>& all, Work work) {
  std::vector<std::thread> threads;
  for (Rank& rank : all)
    threads.emplace_back([&rank, &work] {
      enterHost(rank.rank);
      CHECK(cudaSetDevice(0));
      work(rank);
    });
  for (auto& thread : threads) thread.join();
}

void takeTurn(std::vector<Rank>& all, const std::string& ops, const std::string& sizes) {
  UniqueId id;
  if (!all[0].comm) CHECK(all[0].nccl.uniqueId(&id));
  onEach(all, [&](Rank& rank) {
    if (!rank.comm) CHECK(rank.nccl.initRank(&rank.comm, rank.ranks, id, rank.rank));
    for (auto& op : split(ops))
      for (auto& size : split(sizes)) rank.measure(op, std::stoull(size));
    if (getenv("RANK_NO_TEARDOWN")) return;
    rank.meet();
    CHECK(rank.nccl.destroy(rank.comm));
    rank.comm = nullptr;
  });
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
  Team team;
  pthread_barrier_init(&team.barrier, nullptr, ranks);
  team.batches.resize(ranks);
  team.budget = positiveSetting("RANK_MILLISECONDS", 100) / 1e3;
  team.iterations = positiveSetting("RANK_ITERATIONS", 0);
  std::vector<Rank> all;
  std::string plugin = getenv("NCCL_NET_PLUGIN") ? getenv("NCCL_NET_PLUGIN") : "";
  std::vector<std::future<std::string>> copies;
  for (int r = 0; r < ranks; r++)
    copies.push_back(std::async(std::launch::async, privateCopy, argv[1]));
  UniqueId id;
  for (int r = 0; r < ranks; r++) {
    // A copy of NCCL reads these variables once; a one-rank communicator makes it do so now. It stays
    // open because NCCL 2.28 forgets the plugin when its last communicator closes.
    setenv("NCCL_HOSTID", ("host" + std::to_string(hostOf(r))).c_str(), 1);
    if (r == ranks - 1 && getenv("RANK_WITHOUT_RDMA")) setenv("NCCL_IB_DISABLE", "1", 1);
    if (plugin.find('/') != std::string::npos)
      setenv("NCCL_NET_PLUGIN", privateCopy(plugin).c_str(), 1);
    enterHost(r);
    Rank rank{Nccl(copies[r].get()), r, ranks, &team, &data};
    CHECK(cudaSetDevice(0));
    CHECK(rank.nccl.uniqueId(&id));
    CHECK(rank.nccl.initRank(&rank.firstComm, 1, id, 0));
    CHECK(cudaStreamCreateWithFlags(&rank.stream, cudaStreamNonBlocking));
    all.push_back(rank);
  }
  onEach(all, [&](Rank& rank) { rank.prepare(largest); });
  enterHost(0);
  CHECK(all[0].nccl.version(&version));
  printf("NCCL %d, %d ranks, network %s, loaded in %.1f s\n", version, ranks,
         getenv("NCCL_NET") ? getenv("NCCL_NET") : "built-in", now() - started);

  if (getenv("RANK_TURNS"))
    for (std::string ops, sizes; std::cin >> ops >> sizes;) takeTurn(all, ops, sizes);
  else
    takeTurn(all, argv[3], argv[4]);
  if (getenv("RANK_NO_TEARDOWN")) _exit(0);
  for (Rank& rank : all) CHECK(rank.nccl.destroy(rank.firstComm));
}
