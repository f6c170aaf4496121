/* NCCL's net plugin interface, versions 6 to 12. A plugin exports each table WeftNetVn as the data
 * symbol ncclNetPlugin_vn, and may export WeftCollNetVn as ncclCollNetPlugin_vn. Members have the
 * names that they have in NCCL.
 *
 * Generated from plugin-api/abi by `make generate`. SPDX-License-Identifier: Apache-2.0 OR MIT */
#ifndef WEFT_NET_H
#define WEFT_NET_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Host memory.
#define WEFT_PTR_HOST 1

// GPU memory named by a pointer.
#define WEFT_PTR_CUDA 2

// GPU memory named by a dma-buf.
#define WEFT_PTR_DMABUF 4

// The size of the handle that `listen` writes. It may have any alignment.
#define WEFT_HANDLE_BYTES 128

// The receives in flight on one comm. Its sender holds `maxRecvs` times as many sends.
#define WEFT_MAX_REQUESTS 32

// The most members of a fused device in v9 to v11.
#define WEFT_MAX_FUSED_V9 4

// The most members of a fused device in v12.
#define WEFT_MAX_FUSED_V12 8

// What `irecv` finds in its request slot when the GPU watches the buffer itself.
#define WEFT_OPTIONAL_RECV_COMPLETION 1

// The traffic class of a communicator that chose none.
#define WEFT_TRAFFIC_CLASS_UNSET -1

// The type of a device that needs no code in NCCL's kernels.
#define WEFT_DEVICE_HOST 0

// The log level that prints nothing.
#define WEFT_LOG_NONE 0

// The log level of NCCL's version line.
#define WEFT_LOG_VERSION 1

// The log level of warnings. The latest is also the text of `ncclGetLastError`.
#define WEFT_LOG_WARN 2

// The log level of `NCCL_DEBUG=INFO`.
#define WEFT_LOG_INFO 3

// The log level of fatal errors.
#define WEFT_LOG_ABORT 4

// The log level of traces.
#define WEFT_LOG_TRACE 5

// The log flag of start-up, which is shown by default.
#define WEFT_SUBSYSTEM_INIT 1

// The log flag of the network, which is hidden by default.
#define WEFT_SUBSYSTEM_NET 16

// Every log flag.
#define WEFT_SUBSYSTEM_ALL ~0

// The call worked, or asks to be repeated.
#define WEFT_SUCCESS 0

// A CUDA call failed.
#define WEFT_UNHANDLED_CUDA_ERROR 1

// This host or one of its devices failed.
#define WEFT_SYSTEM_ERROR 2

// A bug.
#define WEFT_INTERNAL_ERROR 3

// One argument is out of range.
#define WEFT_INVALID_ARGUMENT 4

// The calls or settings are wrong together.
#define WEFT_INVALID_USAGE 5

// The peer or the path to it failed.
#define WEFT_REMOTE_ERROR 6

// Never for a plugin to return: NCCL takes it for success.
#define WEFT_IN_PROGRESS 7

// A deadline passed. Only recent releases know this code.
#define WEFT_TIMEOUT 8

// What every call returns: NCCL's `ncclResult_t`.
typedef int WeftCode;

// NCCL's logger, which formats as `printf` does and cuts lines near 1024 bytes.
typedef void (*WeftLogger)(int level,
                           unsigned long flags,
                           const char *file,
                           int line,
                           const char *format,
                           ...);

// Prepares the plugin, once for each time that it is loaded.
typedef WeftCode (*WeftInitV6)(WeftLogger logger);

// Counts the devices, fused ones included.
typedef WeftCode (*WeftDevices)(int *count);

// A device's properties in v6.
typedef struct {
  char *name;
  char *pciPath;
  uint64_t guid;
  int ptrSupport;
  int speed;
  int port;
  float latency;
  int maxComms;
  int maxRecvs;
} WeftPropertiesV6;

// Describes a device in the layout of v6.
typedef WeftCode (*WeftGetPropertiesV6)(int device, WeftPropertiesV6 *properties);

// Writes a handle for one sender, and yields its listener at once.
typedef WeftCode (*WeftListenV6)(int device, void *handle, void **listener);

// Yields a sending comm, or null for "call again with the same handle".
typedef WeftCode (*WeftConnectV6)(int device, void *handle, void **comm);

// Yields a receiving comm, or null for "call again".
typedef WeftCode (*WeftAcceptV6)(void *listener, void **comm);

// Registers memory with a comm, perhaps while another thread moves data on it.
typedef WeftCode (*WeftRegMrV6)(void *comm, void *address, int len, int kind, void **mhandle);

// Optional. Registers memory by its dma-buf, whose descriptor is only borrowed.
typedef WeftCode (*WeftRegMrDmaBuf)(void *comm,
                                    void *address,
                                    size_t len,
                                    int kind,
                                    uint64_t offset,
                                    int fd,
                                    void **mhandle);

// Ends a registration. The memory may be freed next, even with requests pending.
typedef WeftCode (*WeftDeregMr)(void *comm, void *mhandle);

// Starts a send. A null request means "offer it again".
typedef WeftCode (*WeftIsendV6)(void *comm,
                                void *data,
                                int size,
                                int tag,
                                void *mhandle,
                                void **request);

// Starts one receive into `count` buffers. A null request means "offer it again".
typedef WeftCode (*WeftIrecvV6)(void *comm,
                                int count,
                                void **data,
                                int *sizes,
                                int *tags,
                                void **mhandles,
                                void **request);

// Makes a finished receive visible to the GPU. A null request means "done".
typedef WeftCode (*WeftIflush)(void *comm,
                               int count,
                               void **data,
                               int *sizes,
                               void **mhandles,
                               void **request);

// Polls a request. `sizes` is null, or has room for one length a message.
typedef WeftCode (*WeftTest)(void *request, int *done, int *sizes);

// Closes a comm or a listener, which may be null.
typedef WeftCode (*WeftClose)(void *object);

// `ncclNetPlugin_v6`, which NCCL binds from 2.13.
typedef struct {
  const char *name;
  WeftInitV6 init;
  WeftDevices devices;
  WeftGetPropertiesV6 getProperties;
  WeftListenV6 listen;
  WeftConnectV6 connect;
  WeftAcceptV6 accept;
  WeftRegMrV6 regMr;
  WeftRegMrDmaBuf regMrDmaBuf;
  WeftDeregMr deregMr;
  WeftIsendV6 isend;
  WeftIrecvV6 irecv;
  WeftIflush iflush;
  WeftTest test;
  WeftClose closeSend;
  WeftClose closeRecv;
  WeftClose closeListen;
} WeftNetV6;

// A device's properties in v7.
typedef struct {
  char *name;
  char *pciPath;
  uint64_t guid;
  int ptrSupport;
  int speed;
  int port;
  float latency;
  int maxComms;
  int maxRecvs;
  int netDeviceType;
  int netDeviceVersion;
} WeftPropertiesV7;

// Describes a device in the layout of v7.
typedef WeftCode (*WeftGetPropertiesV7)(int device, WeftPropertiesV7 *properties);

// State shared with NCCL's kernels by a plugin with device offload, from v7.
typedef struct {
  // The kind of offload.
  int netDeviceType;
  // Its version.
  int netDeviceVersion;
  // The state, in GPU memory.
  void *handle;
  // The size of that state.
  size_t size;
  // Whether NCCL's progress thread still has to poll.
  int needsProxyProgress;
} WeftDeviceHandle;

// Adds the device handle, which may be null.
typedef WeftCode (*WeftConnectV7)(int device,
                                  void *handle,
                                  void **comm,
                                  WeftDeviceHandle **device_handle);

// Adds the device handle, which may be null.
typedef WeftCode (*WeftAcceptV7)(void *listener, void **comm, WeftDeviceHandle **device_handle);

// Optional. Copies a registration to the GPU, for device offload.
typedef WeftCode (*WeftGetDeviceMr)(void *comm, void *mhandle, void **device_mhandle);

// Optional. Says that the GPU has finished with a receive, for device offload.
typedef WeftCode (*WeftIrecvConsumed)(void *comm, int count, void *request);

// `ncclNetPlugin_v7`, which NCCL binds from 2.19.
typedef struct {
  const char *name;
  WeftInitV6 init;
  WeftDevices devices;
  WeftGetPropertiesV7 getProperties;
  WeftListenV6 listen;
  WeftConnectV7 connect;
  WeftAcceptV7 accept;
  WeftRegMrV6 regMr;
  WeftRegMrDmaBuf regMrDmaBuf;
  WeftDeregMr deregMr;
  WeftIsendV6 isend;
  WeftIrecvV6 irecv;
  WeftIflush iflush;
  WeftTest test;
  WeftClose closeSend;
  WeftClose closeRecv;
  WeftClose closeListen;
  WeftGetDeviceMr getDeviceMr;
  WeftIrecvConsumed irecvConsumed;
} WeftNetV7;

// A device's properties in v8.
typedef struct {
  char *name;
  char *pciPath;
  uint64_t guid;
  int ptrSupport;
  int regIsGlobal;
  int speed;
  int port;
  float latency;
  int maxComms;
  int maxRecvs;
  int netDeviceType;
  int netDeviceVersion;
} WeftPropertiesV8;

// Describes a device in the layout of v8.
typedef WeftCode (*WeftGetPropertiesV8)(int device, WeftPropertiesV8 *properties);

// Widens the length.
typedef WeftCode (*WeftRegMrV8)(void *comm, void *address, size_t len, int kind, void **mhandle);

// `ncclNetPlugin_v8`, which NCCL binds from 2.20.
typedef struct {
  const char *name;
  WeftInitV6 init;
  WeftDevices devices;
  WeftGetPropertiesV8 getProperties;
  WeftListenV6 listen;
  WeftConnectV7 connect;
  WeftAcceptV7 accept;
  WeftRegMrV8 regMr;
  WeftRegMrDmaBuf regMrDmaBuf;
  WeftDeregMr deregMr;
  WeftIsendV6 isend;
  WeftIrecvV6 irecv;
  WeftIflush iflush;
  WeftTest test;
  WeftClose closeSend;
  WeftClose closeRecv;
  WeftClose closeListen;
  WeftGetDeviceMr getDeviceMr;
  WeftIrecvConsumed irecvConsumed;
} WeftNetV8;

// The members of a fused device in v9 to v11.
typedef struct {
  // How many entries of `devs` count.
  int ndevs;
  // Indices of physical devices.
  int devs[WEFT_MAX_FUSED_V9];
} WeftVDevicePropsV9;

// A device's properties in v9 and v10.
typedef struct {
  char *name;
  char *pciPath;
  uint64_t guid;
  int ptrSupport;
  int regIsGlobal;
  int forceFlush;
  int speed;
  int port;
  float latency;
  int maxComms;
  int maxRecvs;
  int netDeviceType;
  int netDeviceVersion;
  WeftVDevicePropsV9 vProps;
  size_t maxP2pBytes;
  size_t maxCollBytes;
} WeftPropertiesV9;

// Describes a device in the layout of v9.
typedef WeftCode (*WeftGetPropertiesV9)(int device, WeftPropertiesV9 *properties);

// Widens the size.
typedef WeftCode (*WeftIsendV9)(void *comm,
                                void *data,
                                size_t size,
                                int tag,
                                void *mhandle,
                                void **request);

// Widens the sizes. The request slot may arrive holding `OPTIONAL_RECV_COMPLETION`.
typedef WeftCode (*WeftIrecvV9)(void *comm,
                                int count,
                                void **data,
                                size_t *sizes,
                                int *tags,
                                void **mhandles,
                                void **request);

// Optional. Adds a device that stands for several, at the next index.
typedef WeftCode (*WeftMakeVDeviceV9)(int *device, WeftVDevicePropsV9 *members);

// `ncclNetPlugin_v9`, which NCCL binds from 2.24.
typedef struct {
  const char *name;
  WeftInitV6 init;
  WeftDevices devices;
  WeftGetPropertiesV9 getProperties;
  WeftListenV6 listen;
  WeftConnectV7 connect;
  WeftAcceptV7 accept;
  WeftRegMrV8 regMr;
  WeftRegMrDmaBuf regMrDmaBuf;
  WeftDeregMr deregMr;
  WeftIsendV9 isend;
  WeftIrecvV9 irecv;
  WeftIflush iflush;
  WeftTest test;
  WeftClose closeSend;
  WeftClose closeRecv;
  WeftClose closeListen;
  WeftGetDeviceMr getDeviceMr;
  WeftIrecvConsumed irecvConsumed;
  WeftMakeVDeviceV9 makeVDevice;
} WeftNetV9;

// Starts, updates or stops a profiler event.
typedef WeftCode (*WeftProfilerCallback)(void **event,
                                         int action,
                                         void *handle,
                                         int64_t plugin_id,
                                         void *payload);

// Adds the profiler.
typedef WeftCode (*WeftInitV10)(WeftLogger logger, WeftProfilerCallback profiler);

// What a communicator asks of the network, from v10.
typedef struct {
  // A number whose meaning is the plugin's own, or `TRAFFIC_CLASS_UNSET`.
  int trafficClass;
} WeftCommConfig;

// Adds the communicator's configuration.
typedef WeftCode (*WeftConnectV10)(int device,
                                   WeftCommConfig *config,
                                   void *handle,
                                   void **comm,
                                   WeftDeviceHandle **device_handle);

// Adds a profiler handle.
typedef WeftCode (*WeftIsendV10)(void *comm,
                                 void *data,
                                 size_t size,
                                 int tag,
                                 void *mhandle,
                                 void *phandle,
                                 void **request);

// Adds an array of profiler handles, which may be null.
typedef WeftCode (*WeftIrecvV10)(void *comm,
                                 int count,
                                 void **data,
                                 size_t *sizes,
                                 int *tags,
                                 void **mhandles,
                                 void **phandles,
                                 void **request);

// `ncclNetPlugin_v10`, which NCCL binds from 2.26.
typedef struct {
  const char *name;
  WeftInitV10 init;
  WeftDevices devices;
  WeftGetPropertiesV9 getProperties;
  WeftListenV6 listen;
  WeftConnectV10 connect;
  WeftAcceptV7 accept;
  WeftRegMrV8 regMr;
  WeftRegMrDmaBuf regMrDmaBuf;
  WeftDeregMr deregMr;
  WeftIsendV10 isend;
  WeftIrecvV10 irecv;
  WeftIflush iflush;
  WeftTest test;
  WeftClose closeSend;
  WeftClose closeRecv;
  WeftClose closeListen;
  WeftGetDeviceMr getDeviceMr;
  WeftIrecvConsumed irecvConsumed;
  WeftMakeVDeviceV9 makeVDevice;
} WeftNetV10;

// Runs for each communicator and yields its context. `config` is only borrowed.
typedef WeftCode (*WeftInitV11)(void **context,
                                uint64_t comm_id,
                                WeftCommConfig *config,
                                WeftLogger logger,
                                WeftProfilerCallback profiler);

// A device's properties in v11.
typedef struct {
  char *name;
  char *pciPath;
  uint64_t guid;
  int ptrSupport;
  int regIsGlobal;
  int forceFlush;
  int speed;
  int port;
  float latency;
  int maxComms;
  int maxRecvs;
  int netDeviceType;
  int netDeviceVersion;
  WeftVDevicePropsV9 vProps;
  size_t maxP2pBytes;
  size_t maxCollBytes;
  int maxMultiRequestSize;
} WeftPropertiesV11;

// Describes a device in the layout of v11.
typedef WeftCode (*WeftGetPropertiesV11)(int device, WeftPropertiesV11 *properties);

// Adds the context.
typedef WeftCode (*WeftListenV11)(void *context, int device, void *handle, void **listener);

// Takes the context in place of the configuration.
typedef WeftCode (*WeftConnectV11)(void *context,
                                   int device,
                                   void *handle,
                                   void **comm,
                                   WeftDeviceHandle **device_handle);

// Ends a context. It is null after a failed `init`.
typedef WeftCode (*WeftFinalize)(void *context);

// Hints about one direction of the traffic to come. -1 means unknown.
typedef struct {
  // The most peers active at once.
  int32_t maxConcurrentPeers;
  // The fewest peers active at once.
  int32_t minConcurrentPeers;
  // The most comms to one peer.
  int32_t maxFlowsPerPeer;
  // The fewest comms to one peer.
  int32_t minFlowsPerPeer;
} WeftCommAttr;

// Hints about the traffic to come, from v11.
typedef struct {
  // About sending.
  WeftCommAttr sendCommAttr;
  // About receiving.
  WeftCommAttr recvCommAttr;
  // A mask of operations.
  uint32_t op;
  // A mask of algorithms.
  uint32_t algo;
  // A mask of protocols.
  uint32_t proto;
} WeftNetAttr;

// Optional. Hints at the traffic to come.
typedef WeftCode (*WeftSetNetAttr)(void *context, WeftNetAttr *attributes);

// `ncclNetPlugin_v11`, which NCCL binds from 2.28.
typedef struct {
  const char *name;
  WeftInitV11 init;
  WeftDevices devices;
  WeftGetPropertiesV11 getProperties;
  WeftListenV11 listen;
  WeftConnectV11 connect;
  WeftAcceptV7 accept;
  WeftRegMrV8 regMr;
  WeftRegMrDmaBuf regMrDmaBuf;
  WeftDeregMr deregMr;
  WeftIsendV10 isend;
  WeftIrecvV10 irecv;
  WeftIflush iflush;
  WeftTest test;
  WeftClose closeSend;
  WeftClose closeRecv;
  WeftClose closeListen;
  WeftGetDeviceMr getDeviceMr;
  WeftIrecvConsumed irecvConsumed;
  WeftMakeVDeviceV9 makeVDevice;
  WeftFinalize finalize;
  WeftSetNetAttr setNetAttr;
} WeftNetV11;

// The members of a fused device in v12.
typedef struct {
  // How many entries of `devs` count.
  int ndevs;
  // Indices of physical devices.
  int devs[WEFT_MAX_FUSED_V12];
} WeftVDevicePropsV12;

// What a device is. Older versions hold a subset of these fields.
typedef struct {
  // The key of the device's topology node. Like `pci_path`, it is never freed.
  char *name;
  // The resolved sysfs path of the PCI function, or null.
  char *pciPath;
  // Devices equal in `guid` and `port` share one bandwidth budget.
  uint64_t guid;
  // The `PTR_` bits of the memory that it reaches.
  int ptrSupport;
  // Whether one registration serves every comm and every contained range.
  int regIsGlobal;
  // 1 if a receive into GPU memory needs a flush whatever the topology.
  int forceFlush;
  // Link speed in Mbit/s.
  int speed;
  // The port's number on its card.
  int port;
  // One-way latency in microseconds.
  float latency;
  // The most comms. NCCL does not enforce it.
  int maxComms;
  // The most buffers in one receive.
  int maxRecvs;
  // `DEVICE_HOST`, unless NCCL's kernels take part.
  int netDeviceType;
  // The version of that offload, or 0.
  int netDeviceVersion;
  // The physical devices behind this one: itself, unless fused.
  WeftVDevicePropsV12 vProps;
  // The largest message. NCCL checks its range and never splits by it.
  size_t maxP2pBytes;
  // The largest in-network collective.
  size_t maxCollBytes;
  // Unread by NCCL.
  int maxMultiRequestSize;
  // The rail, or -1.
  int16_t railId;
  // The plane, or -1.
  int16_t planeId;
} WeftPropertiesV12;

// Describes a device in the layout of v12.
typedef WeftCode (*WeftGetPropertiesV12)(int device, WeftPropertiesV12 *properties);

// Allows more members.
typedef WeftCode (*WeftMakeVDeviceV12)(int *device, WeftVDevicePropsV12 *members);

// `ncclNetPlugin_v12`, which NCCL binds from 2.30.
typedef struct {
  const char *name;
  WeftInitV11 init;
  WeftDevices devices;
  WeftGetPropertiesV12 getProperties;
  WeftListenV11 listen;
  WeftConnectV11 connect;
  WeftAcceptV7 accept;
  WeftRegMrV8 regMr;
  WeftRegMrDmaBuf regMrDmaBuf;
  WeftDeregMr deregMr;
  WeftIsendV10 isend;
  WeftIrecvV10 irecv;
  WeftIflush iflush;
  WeftTest test;
  WeftClose closeSend;
  WeftClose closeRecv;
  WeftClose closeListen;
  WeftGetDeviceMr getDeviceMr;
  WeftIrecvConsumed irecvConsumed;
  WeftMakeVDeviceV12 makeVDevice;
  WeftFinalize finalize;
  WeftSetNetAttr setNetAttr;
} WeftNetV12;

// Runs for each communicator, after the net table's `init`. A failure turns CollNet off.
typedef WeftCode (*WeftCollInit)(void **context, uint64_t comm_id, WeftLogger logger);

// Joins the group whose listeners wrote `handles`, one for each rank. It blocks.
typedef WeftCode (*WeftCollConnect)(void **handles, int ranks, int rank, void *listener, void **comm);

// Says whether an `ncclDataType_t` can be reduced with an `ncclRedOp_t`.
typedef WeftCode (*WeftReduceSupport)(int datatype, int operator, int *supported);

// Starts an all-reduce of `count` elements. A null request means "offer it again".
typedef WeftCode (*WeftIallreduce)(void *comm,
                                   void *input,
                                   void *output,
                                   size_t count,
                                   int datatype,
                                   int operator,
                                   void *input_mhandle,
                                   void *output_mhandle,
                                   void **request);

// One part of a buffer that is in several.
typedef struct {
  // Its registration.
  void *mhandle;
  // Its first byte.
  void *address;
  // Its length in bytes.
  size_t size;
} WeftBufferPart;

// Optional. Starts one window of an all-gather.
typedef WeftCode (*WeftIallgather)(void *comm,
                                   void *input,
                                   int part_count,
                                   WeftBufferPart *output_parts,
                                   size_t bytes_per_rank,
                                   size_t window_offset,
                                   size_t window_bytes,
                                   void *input_mhandle,
                                   void **request);

// Optional. Starts one window of a reduce-scatter.
typedef WeftCode (*WeftIreducescatter)(void *comm,
                                       int part_count,
                                       WeftBufferPart *input_parts,
                                       void *output,
                                       size_t bytes_per_rank,
                                       size_t window_offset,
                                       size_t window_bytes,
                                       int datatype,
                                       int operator,
                                       void *output_mhandle,
                                       void **request);

// Makes a result visible to the GPU. A null request means "done".
typedef WeftCode (*WeftCollFlush)(void *comm, void *data, int size, void *mhandle, void **request);

// `ncclCollNetPlugin_v11`, which NCCL binds from 2.28.
typedef struct {
  const char *name;
  WeftCollInit init;
  WeftDevices devices;
  WeftGetPropertiesV11 getProperties;
  WeftListenV11 listen;
  WeftCollConnect connect;
  WeftReduceSupport reduceSupport;
  WeftRegMrV8 regMr;
  WeftRegMrDmaBuf regMrDmaBuf;
  WeftDeregMr deregMr;
  WeftIallreduce iallreduce;
  WeftIallgather iallgather;
  WeftIreducescatter ireducescatter;
  WeftCollFlush iflush;
  WeftTest test;
  WeftClose closeColl;
  WeftClose closeListen;
  WeftMakeVDeviceV9 makeVDevice;
  WeftFinalize finalize;
} WeftCollNetV11;

// `ncclCollNetPlugin_v12`, which NCCL binds from 2.30.
typedef struct {
  const char *name;
  WeftCollInit init;
  WeftDevices devices;
  WeftGetPropertiesV12 getProperties;
  WeftListenV11 listen;
  WeftCollConnect connect;
  WeftReduceSupport reduceSupport;
  WeftRegMrV8 regMr;
  WeftRegMrDmaBuf regMrDmaBuf;
  WeftDeregMr deregMr;
  WeftIallreduce iallreduce;
  WeftIallgather iallgather;
  WeftIreducescatter ireducescatter;
  WeftCollFlush iflush;
  WeftTest test;
  WeftClose closeColl;
  WeftClose closeListen;
  WeftMakeVDeviceV12 makeVDevice;
  WeftFinalize finalize;
} WeftCollNetV12;

#ifdef __cplusplus
}
#endif

#endif
