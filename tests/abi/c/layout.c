/* The sizes and offsets that NCCL's own headers give on 64-bit Linux. Compiling this is the test. */
#include "weft_net.h"

#define SIZE(type, bytes) _Static_assert(sizeof(type) == (bytes), "size of " #type)
#define AT(type, member, offset) \
  _Static_assert(offsetof(type, member) == (offset), "offset of " #type "." #member)
#define IS(constant, value) _Static_assert((constant) == (value), #constant)

#define SLOTS_V6(type) \
  AT(type, name, 0); \
  AT(type, init, 8); \
  AT(type, devices, 16); \
  AT(type, getProperties, 24); \
  AT(type, listen, 32); \
  AT(type, connect, 40); \
  AT(type, accept, 48); \
  AT(type, regMr, 56); \
  AT(type, regMrDmaBuf, 64); \
  AT(type, deregMr, 72); \
  AT(type, isend, 80); \
  AT(type, irecv, 88); \
  AT(type, iflush, 96); \
  AT(type, test, 104); \
  AT(type, closeSend, 112); \
  AT(type, closeRecv, 120); \
  AT(type, closeListen, 128)
#define SLOTS_V7(type) \
  SLOTS_V6(type); \
  AT(type, getDeviceMr, 136); \
  AT(type, irecvConsumed, 144)
#define SLOTS_V9(type) \
  SLOTS_V7(type); \
  AT(type, makeVDevice, 152)
#define SLOTS_V11(type) \
  SLOTS_V9(type); \
  AT(type, finalize, 160); \
  AT(type, setNetAttr, 168)

SLOTS_V6(WeftNetV6);
SIZE(WeftNetV6, 136);
SLOTS_V7(WeftNetV7);
SIZE(WeftNetV7, 152);
SLOTS_V7(WeftNetV8);
SIZE(WeftNetV8, 152);
SLOTS_V9(WeftNetV9);
SIZE(WeftNetV9, 160);
SLOTS_V9(WeftNetV10);
SIZE(WeftNetV10, 160);
SLOTS_V11(WeftNetV11);
SIZE(WeftNetV11, 176);
SLOTS_V11(WeftNetV12);
SIZE(WeftNetV12, 176);

#define COLLNET(type) \
  AT(type, name, 0); \
  AT(type, init, 8); \
  AT(type, devices, 16); \
  AT(type, getProperties, 24); \
  AT(type, listen, 32); \
  AT(type, connect, 40); \
  AT(type, reduceSupport, 48); \
  AT(type, regMr, 56); \
  AT(type, regMrDmaBuf, 64); \
  AT(type, deregMr, 72); \
  AT(type, iallreduce, 80); \
  AT(type, iallgather, 88); \
  AT(type, ireducescatter, 96); \
  AT(type, iflush, 104); \
  AT(type, test, 112); \
  AT(type, closeColl, 120); \
  AT(type, closeListen, 128); \
  AT(type, makeVDevice, 136); \
  AT(type, finalize, 144); \
  SIZE(type, 152)

COLLNET(WeftCollNetV11);
COLLNET(WeftCollNetV12);
AT(WeftBufferPart, mhandle, 0);
AT(WeftBufferPart, address, 8);
AT(WeftBufferPart, size, 16);
SIZE(WeftBufferPart, 24);

#define IDENTITY(type) \
  AT(type, name, 0); \
  AT(type, pciPath, 8); \
  AT(type, guid, 16); \
  AT(type, ptrSupport, 24)
#define LINK(type, at) \
  AT(type, speed, (at)); \
  AT(type, port, (at) + 4); \
  AT(type, latency, (at) + 8); \
  AT(type, maxComms, (at) + 12); \
  AT(type, maxRecvs, (at) + 16)

SIZE(WeftPropertiesV6, 48);
IDENTITY(WeftPropertiesV6);
LINK(WeftPropertiesV6, 28);

SIZE(WeftPropertiesV7, 56);
IDENTITY(WeftPropertiesV7);
LINK(WeftPropertiesV7, 28);
AT(WeftPropertiesV7, netDeviceType, 48);
AT(WeftPropertiesV7, netDeviceVersion, 52);

SIZE(WeftPropertiesV8, 64);
IDENTITY(WeftPropertiesV8);
LINK(WeftPropertiesV8, 32);
AT(WeftPropertiesV8, regIsGlobal, 28);
AT(WeftPropertiesV8, netDeviceType, 52);
AT(WeftPropertiesV8, netDeviceVersion, 56);

SIZE(WeftPropertiesV9, 104);
IDENTITY(WeftPropertiesV9);
LINK(WeftPropertiesV9, 36);
AT(WeftPropertiesV9, regIsGlobal, 28);
AT(WeftPropertiesV9, forceFlush, 32);
AT(WeftPropertiesV9, netDeviceType, 56);
AT(WeftPropertiesV9, netDeviceVersion, 60);
AT(WeftPropertiesV9, vProps, 64);
AT(WeftPropertiesV9, maxP2pBytes, 88);
AT(WeftPropertiesV9, maxCollBytes, 96);

SIZE(WeftPropertiesV11, 112);
IDENTITY(WeftPropertiesV11);
LINK(WeftPropertiesV11, 36);
AT(WeftPropertiesV11, regIsGlobal, 28);
AT(WeftPropertiesV11, forceFlush, 32);
AT(WeftPropertiesV11, netDeviceType, 56);
AT(WeftPropertiesV11, netDeviceVersion, 60);
AT(WeftPropertiesV11, vProps, 64);
AT(WeftPropertiesV11, maxP2pBytes, 88);
AT(WeftPropertiesV11, maxCollBytes, 96);
AT(WeftPropertiesV11, maxMultiRequestSize, 104);

SIZE(WeftPropertiesV12, 128);
IDENTITY(WeftPropertiesV12);
LINK(WeftPropertiesV12, 36);
AT(WeftPropertiesV12, regIsGlobal, 28);
AT(WeftPropertiesV12, forceFlush, 32);
AT(WeftPropertiesV12, netDeviceType, 56);
AT(WeftPropertiesV12, netDeviceVersion, 60);
AT(WeftPropertiesV12, vProps, 64);
AT(WeftPropertiesV12, maxP2pBytes, 104);
AT(WeftPropertiesV12, maxCollBytes, 112);
AT(WeftPropertiesV12, maxMultiRequestSize, 120);
AT(WeftPropertiesV12, railId, 124);
AT(WeftPropertiesV12, planeId, 126);

SIZE(WeftVDevicePropsV9, 20);
AT(WeftVDevicePropsV9, devs, 4);
SIZE(WeftVDevicePropsV12, 36);
AT(WeftVDevicePropsV12, devs, 4);
SIZE(WeftCommConfig, 4);
AT(WeftCommConfig, trafficClass, 0);
SIZE(WeftCommAttr, 16);
AT(WeftCommAttr, minConcurrentPeers, 4);
AT(WeftCommAttr, maxFlowsPerPeer, 8);
AT(WeftCommAttr, minFlowsPerPeer, 12);
SIZE(WeftNetAttr, 44);
AT(WeftNetAttr, recvCommAttr, 16);
AT(WeftNetAttr, op, 32);
AT(WeftNetAttr, algo, 36);
AT(WeftNetAttr, proto, 40);
SIZE(WeftDeviceHandle, 32);
AT(WeftDeviceHandle, netDeviceVersion, 4);
AT(WeftDeviceHandle, handle, 8);
AT(WeftDeviceHandle, size, 16);
AT(WeftDeviceHandle, needsProxyProgress, 24);

IS(WEFT_HANDLE_BYTES, 128);
IS(WEFT_MAX_REQUESTS, 32);
IS(WEFT_OPTIONAL_RECV_COMPLETION, 1);
IS(WEFT_PTR_HOST, 1);
IS(WEFT_PTR_CUDA, 2);
IS(WEFT_PTR_DMABUF, 4);
IS(WEFT_SUCCESS, 0);
IS(WEFT_SYSTEM_ERROR, 2);
IS(WEFT_INTERNAL_ERROR, 3);
IS(WEFT_INVALID_ARGUMENT, 4);
IS(WEFT_INVALID_USAGE, 5);
IS(WEFT_REMOTE_ERROR, 6);
IS(WEFT_LOG_WARN, 2);
IS(WEFT_LOG_INFO, 3);
IS(WEFT_SUBSYSTEM_INIT, 0x1);
IS(WEFT_SUBSYSTEM_NET, 0x10);
