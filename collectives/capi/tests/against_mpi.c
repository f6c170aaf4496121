/* Makes each call through weft.h and through MPI on the same inputs, and compares the bytes. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <weft.h>

#define REQUIRE(condition)                                                                 \
  do {                                                                                     \
    if (!(condition)) {                                                                    \
      fprintf(stderr, "rank %d, line %d, %s: %s\n", rank, __LINE__, doing, weftGetLastError()); \
      exit(1);                                                                             \
    }                                                                                      \
  } while (0)
/* `len` bytes of the two outputs must be equal after the two calls. */
#define AGREE(weft_call, mpi_call, len) \
  do {                                  \
    memset(ours, 1, len);               \
    memset(theirs, 2, len);             \
    REQUIRE(weft_call == weftSuccess);  \
    REQUIRE(mpi_call == MPI_SUCCESS);   \
    REQUIRE(!memcmp(ours, theirs, len)); \
    compared++;                         \
  } while (0)
#define WORLD MPI_COMM_WORLD

enum { LARGEST = 70001 };
static int rank, ranks, compared;
static char doing[64];
static void *input, *ours, *theirs;
static weftComm_t comm;

typedef struct {
  weftDataType_t weft;
  MPI_Datatype mpi;
  size_t size;
} Type;

/* Small enough that nothing overflows or rounds, since the two combine in different orders. */
static void fill(Type type, size_t count) {
  for (size_t i = 0; i < count; i++) {
    int value = 1 + rand() % 4, sign = rand() % 2 ? 1 : -1;
    switch (type.weft) {
    case weftInt8: ((int8_t *)input)[i] = sign * value; break;
    case weftUint8: ((uint8_t *)input)[i] = value; break;
    case weftInt32: ((int32_t *)input)[i] = sign * value * 100; break;
    case weftUint32: ((uint32_t *)input)[i] = value * 100; break;
    case weftInt64: ((int64_t *)input)[i] = sign * value * 100000; break;
    case weftUint64: ((uint64_t *)input)[i] = value * 100000; break;
    case weftFloat32: ((float *)input)[i] = sign * value / 4.0f; break;
    default: ((double *)input)[i] = sign * value / 4.0;
    }
  }
}

static void compare(Type type, int count) {
  const weftDataType_t w = type.weft;
  const MPI_Datatype m = type.mpi;
  const MPI_Op operators[] = {
      [weftSum] = MPI_SUM, [weftProd] = MPI_PROD, [weftMax] = MPI_MAX, [weftMin] = MPI_MIN};
  const size_t block = count * type.size;
  const int root = count % ranks, next = (rank + 1) % ranks, last = (rank + ranks - 1) % ranks;
  snprintf(doing, sizeof doing, "%d elements of type %d", count, w);
  fill(type, (size_t)count * ranks);

  for (weftRedOp_t op = weftSum; op <= weftMin; op++) {
    AGREE(weftAllReduce(input, ours, count, w, op, comm, NULL),
          MPI_Allreduce(input, theirs, count, m, operators[op], WORLD), block);
    AGREE(weftReduceScatter(input, ours, count, w, op, comm, NULL),
          MPI_Reduce_scatter_block(input, theirs, count, m, operators[op], WORLD), block);
    AGREE(weftReduce(input, rank == root ? ours : NULL, count, w, op, root, comm, NULL),
          MPI_Reduce(input, theirs, count, m, operators[op], root, WORLD), block * (rank == root));
  }
  AGREE(weftAllGather(input, ours, count, w, comm, NULL),
        MPI_Allgather(input, count, m, theirs, count, m, WORLD), block * ranks);
  AGREE(weftAlltoAll(input, ours, count, w, comm, NULL),
        MPI_Alltoall(input, count, m, theirs, count, m, WORLD), block * ranks);
  AGREE(weftBroadcast(rank == root ? input : NULL, ours, count, w, root, comm, NULL),
        MPI_Bcast(rank == root ? memcpy(theirs, input, block) : theirs, count, m, root, WORLD),
        block);
  AGREE(weftSendRecv(input, count, next, ours, count, last, w, comm, NULL),
        MPI_Sendrecv(input, count, m, next, 0, theirs, count, m, last, 0, WORLD, MPI_STATUS_IGNORE),
        block);
  if (rank == 0) REQUIRE(weftSend(input, count, w, 1, comm, NULL) == weftSuccess);
  if (rank == 1) AGREE(weftRecv(ours, count, w, 0, comm, NULL),
                       MPI_Recv(theirs, count, m, 0, 0, WORLD, MPI_STATUS_IGNORE), block);
  if (rank == 0) MPI_Send(input, count, m, 1, 0, WORLD);
}

static void refuse_bad_arguments(void) {
  const weftResult_t refused = weftInvalidArgument;
  weftComm_t other = comm;
  REQUIRE(weftCommInitRank(&other, 2, NULL, 1, 0, weftHost) == refused && other == NULL);
  REQUIRE(weftCommInitRank(&other, 2, "localhost", 1, 2, weftHost) == refused);
  REQUIRE(weftCommInitRank(&other, 1, "localhost", 0, 0, 7) == refused);
  REQUIRE(weftCommInitRank(&other, 1, "localhost", 0, 0, weftCuda) == weftSystemError);
  REQUIRE(strstr(weftGetLastError(), "CUDA"));
  REQUIRE(weftCommInitRank(&other, 1, "localhost", 0, 0, weftHost) == weftSuccess);
  REQUIRE(weftCommDestroy(other) == weftSuccess && weftCommDestroy(NULL) == weftSuccess);
  REQUIRE(weftBarrier(NULL) == refused && weftCommCount(comm, NULL) == refused);
  REQUIRE(weftAllReduce(NULL, ours, 1, weftInt8, weftSum, comm, NULL) == refused);
  REQUIRE(weftAllReduce(input, ours, 1, 10, weftSum, comm, NULL) == refused);
  REQUIRE(weftAllReduce(input, ours, 1, weftInt8, -1, comm, NULL) == refused);
  REQUIRE(weftAllGather(input, ours, SIZE_MAX / 2, weftInt8, comm, NULL) == refused);
  REQUIRE(weftBroadcast(input, ours, 1, weftInt8, -1, comm, NULL) == refused);
  REQUIRE(weftAllReduce(ours, (char *)ours + 1, 2, weftInt8, weftSum, comm, NULL) == refused);
  REQUIRE(strstr(weftGetLastError(), "overlap"));
}

int main(void) {
  MPI_Init(NULL, NULL);
  MPI_Comm_rank(WORLD, &rank);
  MPI_Comm_size(WORLD, &ranks);
  srand(rank + 1);
  input = calloc(ranks * LARGEST, 8);
  ours = calloc(ranks * LARGEST, 8);
  theirs = calloc(ranks * LARGEST, 8);
  REQUIRE(weftCommInitFromEnv(&comm, weftHost) == weftSuccess);
  refuse_bad_arguments();

  const Type types[] = {{weftInt8, MPI_INT8_T, 1},    {weftUint8, MPI_UINT8_T, 1},
                        {weftInt32, MPI_INT32_T, 4},  {weftUint32, MPI_UINT32_T, 4},
                        {weftInt64, MPI_INT64_T, 8},  {weftUint64, MPI_UINT64_T, 8},
                        {weftFloat32, MPI_FLOAT, 4},  {weftFloat64, MPI_DOUBLE, 8}};
  for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
    compare(types[i], 2);
    compare(types[i], LARGEST);
  }
  REQUIRE(weftBarrier(comm) == weftSuccess && weftCommDestroy(comm) == weftSuccess);
  if (rank == 0) printf("%d results agree\n", compared);
  return MPI_Finalize();
}
