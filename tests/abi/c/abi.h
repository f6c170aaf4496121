/* The types of the one ABI version that -DVERSION selects. Nothing else in the driver names a type
 * of ours, so another abi.h puts the same driver on NCCL's own headers. */
#include "weft_net.h"

#define PASTE(left, right) left##right
#define NUMBERED(prefix, number) PASTE(prefix, number)

typedef NUMBERED(WeftNetV, VERSION) Net;
typedef WeftCommConfig Config;
typedef WeftDeviceHandle DeviceHandle;
typedef int LogLevel;

#if VERSION == 10
typedef WeftPropertiesV9 Properties;
#else
typedef NUMBERED(WeftPropertiesV, VERSION) Properties;
#endif

#if VERSION >= 12
typedef WeftVDevicePropsV12 Group;
#else
typedef WeftVDevicePropsV9 Group;
#endif
