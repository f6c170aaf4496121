// A CUDA driver whose memory is the host's, so that a software provider can move it.
// Its flush does nothing, as on Grace. With the trait no-flush, GPU 2 lacks even that.
#include "stand_in.h"

#include <fcntl.h>

enum { DEVICE_ORDINAL = 9, FLUSH_OPTIONS = 117, INVALID_VALUE = 1 };

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { return *version = 12080, 0; }
int cuDeviceGetCount(int *gpus) { return *gpus = 4, 0; }
int cuDeviceGet(int *gpu, int ordinal) { return *gpu = ordinal, 0; }
int cuCtxGetCurrent(void **context) { return *context = context, 0; }
int cuMemAlloc_v2(void **address, size_t len) { return *address = malloc(len), 0; }
int cuMemcpy(void *to, const void *from, size_t len) { return memcpy(to, from, len), 0; }
int cuMemFree_v2(void *address) { return free(address), 0; }

int cuMemGetHandleForAddressRange(int *fd, void *address, size_t len, int kind, long flags) {
  return *fd = open("/dev/null", O_RDONLY), 0;
}

int cuPointerGetAttribute(int *value, int attribute, void *address) {
  return *value = 3, attribute == DEVICE_ORDINAL ? 0 : INVALID_VALUE;
}

int cuDeviceGetAttribute(int *value, int attribute, int gpu) {
  return *value = gpu != 2 || !is("no-flush"), attribute == FLUSH_OPTIONS ? 0 : INVALID_VALUE;
}

int cuFlushGPUDirectRDMAWrites(int target, int scope) {
  RECORD("driver flush\n");
  return 0;
}
