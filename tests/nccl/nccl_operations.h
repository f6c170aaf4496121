// NCCL's calls, and the six operations that nccl_ranks.cpp makes of them, each with its right result.
#pragma once
#include <cuda_runtime.h>
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <string>
#include <vector>

#define CHECK(call)                                                 \
  do {                                                              \
    if (int rc = (int)(call)) {                                     \
      fprintf(stderr, "FAILED: %s returned %d\n", #call, rc);       \
      _exit(1);                                                     \
    }                                                               \
  } while (0)

struct UniqueId { char bytes[128]; };

struct Nccl {
  int (*version)(int*);
  int (*uniqueId)(UniqueId*);
  int (*initRank)(void**, int, UniqueId, int);
  int (*allReduce)(const void*, void*, size_t, int, int, void*, cudaStream_t);
  int (*allGather)(const void*, void*, size_t, int, void*, cudaStream_t);
  int (*reduceScatter)(const void*, void*, size_t, int, int, void*, cudaStream_t);
  int (*broadcast)(const void*, void*, size_t, int, int, void*, cudaStream_t);
  int (*send)(const void*, size_t, int, int, void*, cudaStream_t);
  int (*recv)(void*, size_t, int, int, void*, cudaStream_t);
  int (*groupStart)();
  int (*groupEnd)();
  int (*asyncError)(void*, int*);
  int (*destroy)(void*);

  explicit Nccl(const std::string& path) {
    void* lib = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!lib) fprintf(stderr, "%s\n", dlerror());
    CHECK(!lib);
    bind(lib, "ncclGetVersion", version);
    bind(lib, "ncclGetUniqueId", uniqueId);
    bind(lib, "ncclCommInitRank", initRank);
    bind(lib, "ncclAllReduce", allReduce);
    bind(lib, "ncclAllGather", allGather);
    bind(lib, "ncclReduceScatter", reduceScatter);
    bind(lib, "ncclBroadcast", broadcast);
    bind(lib, "ncclSend", send);
    bind(lib, "ncclRecv", recv);
    bind(lib, "ncclGroupStart", groupStart);
    bind(lib, "ncclGroupEnd", groupEnd);
    bind(lib, "ncclCommGetAsyncError", asyncError);
    bind(lib, "ncclCommDestroy", destroy);
  }

  template <class F> static void bind(void* lib, const char* name, F& slot) {
    CHECK(!(slot = (F)dlsym(lib, name)));
  }
};

// One of NCCL's data types.
struct Element {
  int code;
  size_t bytes;

  bool operator==(const Element& other) const { return code == other.code; }
};
constexpr Element kUint32{3, 4}, kFloat32{7, 4}, kBfloat16{9, 2};

// `count` results from `at` are the sum, over the ranks [from, to), of their inputs from `first`.
struct Expected {
  size_t at, count;
  int from, to;
  size_t first;

  Expected slice(size_t offset, size_t length) const {
    return {at + offset, length, from, to, first + offset};
  }
};

// One rank's part in an operation. As in nccl-tests, its size is that of the larger buffer.
struct Operation {
  enum Kind { kAllReduce, kAllGather, kReduceScatter, kBroadcast, kSendRecv, kAllToAll } kind;
  int rank, ranks;
  Element element;
  size_t count, share;

  Operation(const std::string& name, size_t bytes, Element element, int rank, int ranks)
      : rank(rank), ranks(ranks), element(element) {
    static const std::vector<std::string> names = {"allreduce", "allgather", "reducescatter",
                                                   "broadcast", "sendrecv",  "alltoall"};
    auto found = std::find(names.begin(), names.end(), name);
    CHECK(found == names.end());
    kind = Kind(found - names.begin());
    size_t shares = kind == kAllGather || kind == kReduceScatter || kind == kAllToAll ? ranks : 1;
    share = std::max<size_t>(bytes / element.bytes / shares, 1);
    count = share * shares;
  }

  size_t bytes() const { return count * element.bytes; }
  int next() const { return (rank + 1) % ranks; }
  int previous() const { return (rank + ranks - 1) % ranks; }

  void launch(const Nccl& nccl, const char* in, char* out, void* comm, cudaStream_t stream) const {
    constexpr int kSum = 0, kRoot = 0;
    int type = element.code;
    CHECK(nccl.groupStart());
    switch (kind) {
      case kAllReduce: CHECK(nccl.allReduce(in, out, count, type, kSum, comm, stream)); break;
      case kAllGather: CHECK(nccl.allGather(in, out, share, type, comm, stream)); break;
      case kReduceScatter: CHECK(nccl.reduceScatter(in, out, share, type, kSum, comm, stream)); break;
      case kBroadcast: CHECK(nccl.broadcast(in, out, count, type, kRoot, comm, stream)); break;
      case kSendRecv:
        CHECK(nccl.send(in, count, type, next(), comm, stream));
        CHECK(nccl.recv(out, count, type, previous(), comm, stream));
        break;
      case kAllToAll:
        for (int peer = 0; peer < ranks; peer++) {
          size_t offset = peer * share * element.bytes;
          CHECK(nccl.send(in + offset, share, type, peer, comm, stream));
          CHECK(nccl.recv(out + offset, share, type, peer, comm, stream));
        }
    }
    CHECK(nccl.groupEnd());
  }

  std::vector<Expected> results() const {
    if (kind == kAllReduce) return {{0, count, 0, ranks, 0}};
    if (kind == kReduceScatter) return {{0, share, 0, ranks, rank * share}};
    if (kind == kBroadcast) return {{0, count, 0, 1, 0}};
    if (kind == kSendRecv) return {{0, count, previous(), previous() + 1, 0}};
    std::vector<Expected> parts;
    for (int peer = 0; peer < ranks; peer++)
      parts.push_back({peer * share, share, peer, peer + 1, kind == kAllToAll ? rank * share : 0});
    return parts;
  }

  // The bytes that cross each rank's link, which make its bus bandwidth.
  double busBytes() const {
    double others = double(ranks - 1) / ranks;
    return bytes() * (kind == kAllReduce ? 2 * others : count == share ? 1 : others);
  }
};
