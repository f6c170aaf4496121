/* Weft's collectives: NCCL's operations on host or CUDA memory, with no NCCL. Link with -lweft.
 *
 * Every rank makes the same collective calls in the same order. Unlike NCCL's, a call returns only
 * when this rank's part is done. With weftCuda, it first waits for the work on `stream`, and runs
 * its kernels there. After any error but weftInvalidArgument, destroy the communicator.
 *
 * Each pointer must be valid for what its function describes, and used by nothing else until the
 * function returns. A null pointer where one is needed is an error.
 *
 * Generated from collectives/capi by `make generate`. SPDX-License-Identifier: Apache-2.0 OR MIT */

#ifndef WEFT_H
#define WEFT_H

#include <stddef.h>

// One rank of a job. One thread at a time may use it.
typedef struct weftComm weftComm;

// `weftSuccess` or an error, numbered as `ncclResult_t` is.
typedef int weftResult_t;

// A communicator.
typedef struct weftComm *weftComm_t;

// Where a communicator's buffers live.
typedef int weftMemory_t;

// The type of elements, numbered as `ncclDataType_t` is.
typedef int weftDataType_t;

// How elements are combined, numbered as `ncclRedOp_t` is. Integers wrap.
typedef int weftRedOp_t;

// A `cudaStream_t` or `CUstream`. A host communicator ignores it.
typedef void *weftStream_t;

// No error.
#define weftSuccess 0

// This host, its libraries, its GPU or its network devices failed.
#define weftSystemError 2

// A bug in Weft.
#define weftInternalError 3

// An argument is wrong. Nothing was sent, and the communicator is still usable.
#define weftInvalidArgument 4

// A setting is wrong, or ranks disagree.
#define weftInvalidUsage 5

// Another rank, or the path to it, failed.
#define weftRemoteError 6

// In host memory.
#define weftHost 0

// On the GPU that is current when the communicator is made. Its context must outlive it.
#define weftCuda 1

// `int8_t`
#define weftInt8 0

// `uint8_t`
#define weftUint8 1

// `int32_t`
#define weftInt32 2

// `uint32_t`
#define weftUint32 3

// `int64_t`
#define weftInt64 4

// `uint64_t`
#define weftUint64 5

// IEEE half precision
#define weftFloat16 6

// `float`
#define weftFloat32 7

// `double`
#define weftFloat64 8

// The upper half of a `float`
#define weftBfloat16 9

// The sum.
#define weftSum 0

// The product.
#define weftProd 1

// The greatest.
#define weftMax 2

// The least.
#define weftMin 3

// The sum, divided by the number of ranks.
#define weftAvg 4

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Joins the job that mpirun, torchrun or Slurm started, which meets at MASTER_ADDR and
// MASTER_PORT. It returns once every rank has arrived.
weftResult_t weftCommInitFromEnv(weftComm_t *comm, weftMemory_t memory);

// Joins a job as `rank` of `nranks`. Rank 0 listens at `host` and `port`, and the others call.
weftResult_t weftCommInitRank(weftComm_t *comm,
                              int nranks,
                              const char *host,
                              int port,
                              int rank,
                              weftMemory_t memory);

// Leaves the job and frees `comm`, which may be null. To its peers, a process that exits without
// this has died.
weftResult_t weftCommDestroy(weftComm_t comm);

// Stores the number of ranks.
weftResult_t weftCommCount(weftComm_t comm, int *count);

// Stores this rank's number, from 0.
weftResult_t weftCommUserRank(weftComm_t comm, int *rank);

// The cause of this thread's last error, and what to do about it. It is valid until the next.
const char *weftGetLastError(void);

// Returns once every rank has called it.
weftResult_t weftBarrier(weftComm_t comm);

// Gives every rank the combination of all `sendbuff`s, with the same bits on each. In place,
// `sendbuff == recvbuff`.
weftResult_t weftAllReduce(const void *sendbuff,
                           void *recvbuff,
                           size_t count,
                           weftDataType_t datatype,
                           weftRedOp_t op,
                           weftComm_t comm,
                           weftStream_t stream);

// Puts the `sendcount` elements of rank i at `recvbuff + i * sendcount` on every rank. In place,
// `sendbuff == recvbuff + rank * sendcount`.
weftResult_t weftAllGather(const void *sendbuff,
                           void *recvbuff,
                           size_t sendcount,
                           weftDataType_t datatype,
                           weftComm_t comm,
                           weftStream_t stream);

// Combines all `sendbuff`s of `nranks * recvcount` elements, and gives block i to rank i. In
// place, `recvbuff == sendbuff + rank * recvcount`.
weftResult_t weftReduceScatter(const void *sendbuff,
                               void *recvbuff,
                               size_t recvcount,
                               weftDataType_t datatype,
                               weftRedOp_t op,
                               weftComm_t comm,
                               weftStream_t stream);

// Gives every rank the `sendbuff` of `root`; elsewhere that may be null. In place,
// `sendbuff == recvbuff`.
weftResult_t weftBroadcast(const void *sendbuff,
                           void *recvbuff,
                           size_t count,
                           weftDataType_t datatype,
                           int root,
                           weftComm_t comm,
                           weftStream_t stream);

// Gives `root` the combination of all `sendbuff`s; elsewhere `recvbuff` may be null. In place,
// `sendbuff == recvbuff`.
weftResult_t weftReduce(const void *sendbuff,
                        void *recvbuff,
                        size_t count,
                        weftDataType_t datatype,
                        weftRedOp_t op,
                        int root,
                        weftComm_t comm,
                        weftStream_t stream);

// Makes block j of rank i's `sendbuff` block i of rank j's `recvbuff`. A block has `count`
// elements. In place, `sendbuff == recvbuff`.
weftResult_t weftAlltoAll(const void *sendbuff,
                          void *recvbuff,
                          size_t count,
                          weftDataType_t datatype,
                          weftComm_t comm,
                          weftStream_t stream);

// Sends to `peer`. It may wait until that rank receives.
weftResult_t weftSend(const void *sendbuff,
                      size_t count,
                      weftDataType_t datatype,
                      int peer,
                      weftComm_t comm,
                      weftStream_t stream);

// Receives the next message from `peer`, which must have the same count and type.
weftResult_t weftRecv(void *recvbuff,
                      size_t count,
                      weftDataType_t datatype,
                      int peer,
                      weftComm_t comm,
                      weftStream_t stream);

// Sends to `to` and receives from `from` at once, as an NCCL group of the two does. The buffers
// must be apart.
weftResult_t weftSendRecv(const void *sendbuff,
                          size_t sendcount,
                          int to,
                          void *recvbuff,
                          size_t recvcount,
                          int from,
                          weftDataType_t datatype,
                          weftComm_t comm,
                          weftStream_t stream);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* WEFT_H */
