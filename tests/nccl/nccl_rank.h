// One rank of nccl_ranks.cpp: its buffers, and how it checks and times an operation.
#pragma once
#include <cuda_runtime.h>
#include <pthread.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "nccl_data.h"
#include "nccl_operations.h"

inline double secondsOn(clockid_t clock) {
  timespec time;
  CHECK(clock_gettime(clock, &time));
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

inline double now() { return secondsOn(CLOCK_MONOTONIC); }

// Operations that are launched in a row and then waited for.
struct Batch {
  double start, end;
  // The CPU seconds spent asking whether they had finished, which is the rig's cost alone.
  double polling;
};

struct Timing {
  double seconds, coresPerRank;
};

// What all the ranks share.
struct Team {
  pthread_barrier_t barrier;
  // Each rank's part in the last batch.
  std::vector<Batch> batches;
  // The seconds to time a case for.
  double budget;
  // The operations in a batch, or 0 to fit them to the budget.
  int iterations;
};

// What a rank sends, in GPU memory.
struct Input {
  char* buffer;
  uint32_t salt;
};

struct Rank {
  // Data passes between GPU and host in pieces, since pinning memory is slow.
  static constexpr size_t kPieceBytes = 4 << 20;
  static constexpr int kMostIterations = 100, kBatchesInBudget = 5;
  static constexpr size_t kFewestBatches = 3;

  Nccl nccl;
  int rank, ranks;
  Team* team;
  const Data* data;
  void *firstComm = nullptr, *comm = nullptr;
  cudaStream_t stream = nullptr;
  // A batch ends on other data than the operations before it, so that a stale result is wrong.
  Input usual{nullptr, 1}, closing{nullptr, 2};
  char *out = nullptr, *piece = nullptr;

  // Makes the inputs once, for every operation of up to `bytes`.
  void prepare(size_t bytes) {
    CHECK(cudaMalloc(&out, bytes));
    CHECK(cudaMallocHost(&piece, kPieceBytes));
    for (Input* input : {&usual, &closing}) {
      CHECK(cudaMalloc(&input->buffer, bytes));
      fill(*input, bytes / data->type().bytes);
    }
  }

  void fill(const Input& input, size_t count) {
    size_t width = data->type().bytes, most = kPieceBytes / width;
    for (size_t done = 0; done < count; done += most) {
      size_t length = std::min(most, count - done);
      data->fill(piece, done, length, rank, input.salt);
      char* to = input.buffer + done * width;
      CHECK(cudaMemcpyAsync(to, piece, length * width, cudaMemcpyHostToDevice, stream));
      CHECK(cudaStreamSynchronize(stream));
    }
  }

  // Ends the program unless `out` holds the result of `op` on `input`.
  void check(const Operation& op, const Input& input) {
    size_t width = op.element.bytes, most = kPieceBytes / width;
    for (const Expected& whole : op.results())
      for (size_t done = 0; done < whole.count; done += most) {
        Expected part = whole.slice(done, std::min(most, whole.count - done));
        const char* from = out + part.at * width;
        CHECK(cudaMemcpyAsync(piece, from, part.count * width, cudaMemcpyDeviceToHost, stream));
        CHECK(cudaStreamSynchronize(stream));
        if (!data->check(piece, part, rank, input.salt)) _exit(1);
      }
  }

  void meet() { pthread_barrier_wait(&team->barrier); }

  void wait() {
    double since = now();
    while (cudaStreamQuery(stream) == cudaErrorNotReady) {
      int error = 0;
      CHECK(nccl.asyncError(comm, &error));
      CHECK(error);
      // Half a percent of the time so far, so that a long wait leaves the cores to the transport.
      usleep(useconds_t(std::clamp((now() - since) * 1e6 / 200, 20.0, 1000.0)));
    }
    CHECK(cudaStreamSynchronize(stream));
  }

  // Runs from when the first rank starts until the last has finished. All get the same answer.
  Batch run(const Operation& op, int iterations, const Input& last) {
    meet();
    double start = now();
    for (int left = iterations; left > 0; left--)
      op.launch(nccl, left == 1 ? last.buffer : usual.buffer, out, comm, stream);
    double cpu = secondsOn(CLOCK_THREAD_CPUTIME_ID);
    wait();
    team->batches[rank] = {start, now(), secondsOn(CLOCK_THREAD_CPUTIME_ID) - cpu};
    meet();
    Batch whole{start, start, 0};
    for (const Batch& part : team->batches) {
      whole.start = std::min(whole.start, part.start);
      whole.end = std::max(whole.end, part.end);
      whole.polling += part.polling;
    }
    return whole;
  }

  void verify(const Operation& op, const Input& input) {
    CHECK(cudaMemsetAsync(out, 0xff, op.bytes(), stream));
    wait();
    run(op, 1, input);
    check(op, input);
  }

  // The median batch. Batches too short to hide the cost of waiting serve as the warm-up.
  Timing timeBatches(const Operation& op) {
    int iterations = std::max(team->iterations, 1);
    std::vector<double> times;
    double timed = 0, polling = 0, cpuStart = 0, wallStart = 0;
    meet();
    while (times.size() < kFewestBatches || timed < team->budget) {
      if (times.empty()) {
        timed = polling = 0;
        cpuStart = secondsOn(CLOCK_PROCESS_CPUTIME_ID);
        wallStart = now();
      }
      Batch batch = run(op, iterations, closing);
      double each = (batch.end - batch.start) / iterations;
      double enough = std::min<double>(team->budget / kBatchesInBudget / each, kMostIterations);
      if (!team->iterations && enough > 1.5 * iterations) {
        iterations = int(std::ceil(enough));
        times.clear();
        continue;
      }
      times.push_back(each);
      timed += batch.end - batch.start;
      polling += batch.polling;
    }
    double cpu = std::max(secondsOn(CLOCK_PROCESS_CPUTIME_ID) - cpuStart - polling, 0.0);
    double cores = cpu / (now() - wallStart) / ranks;
    // No rank may spend CPU on checking before all have read the clocks.
    meet();
    std::sort(times.begin(), times.end());
    return {(times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2, cores};
  }

  void loop(const Operation& op, const std::filesystem::path& folder) {
    // Rank 0 writes it between two meetings, and all read it after the second.
    static bool stop = false;
    std::ofstream steps;
    if (rank == 0) steps.open(folder / "steps");
    while (!std::filesystem::exists(folder / "go")) usleep(10000);
    while (!stop) {
      closing.salt++;
      fill(closing, op.count);
      verify(op, closing);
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
    // This also makes any connections that the operation needs, and warms them.
    verify(op, usual);
    if (const char* folder = getenv("RANK_LOOP")) return loop(op, folder);
    if (getenv("RANK_UNTIMED")) {
      // Enough to go twice round NCCL's eight slots.
      run(op, int(std::clamp<size_t>((128u << 20) / op.bytes(), 2, 16)), usual);
      verify(op, closing);
      meet();
      if (rank == 0) printf("%-13s %10zu B correct\n", name.c_str(), bytes);
      return;
    }
    Timing timing = timeBatches(op);
    check(op, closing);
    meet();
    if (rank == 0)
      printf("%-13s %10zu B %12.2f us %10.6f GB/s busbw %5.2f cores/rank\n", name.c_str(), bytes,
             timing.seconds * 1e6, op.busBytes() / timing.seconds / 1e9, timing.coresPerRank);
  }
};
