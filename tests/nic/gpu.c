/* Reaches GPU memory with the GPU's own copy engines, where a real card would use PCIe. */
#include "nic.h"

#include <dlfcn.h>

enum { MEMORY_TYPE = 2, DEVICE_MEMORY = 2, NON_BLOCKING = 1, STAGING_BYTES = 4 << 20 };

int cuPointerGetAttribute(void *value, int attribute, uint64_t address);
int cuDevicePrimaryCtxRetain(void **context, int gpu);
int cuCtxCreate_v2(void **context, unsigned flags, int gpu);
int cuCtxPushCurrent_v2(void *context);
int cuCtxPopCurrent_v2(void **context);
int cuStreamCreate(void **stream, unsigned flags);
int cuStreamSynchronize(void *stream);
int cuMemAllocHost_v2(void **address, size_t len);
int cuMemcpyAsync(uint64_t to, uint64_t from, size_t len, void *stream);

/* Calls one of those in the driver that the process has loaded. */
#define CUDA(name, ...) \
  ({ \
    static typeof(name) *_Atomic function; \
    if (!function) function = driver_function(#name); \
    function ? function(__VA_ARGS__) : -1; \
  })

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *context, *stream, *staging;

static void *driver_function(const char *name) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return driver ? dlsym(driver, name) : NULL;
}

bool is_gpu_memory(uint64_t address) {
  unsigned type = 0;
  return !CUDA(cuPointerGetAttribute, &type, MEMORY_TYPE, address) && type == DEVICE_MEMORY;
}

/* A copy in the program's context stalls while the program waits in the driver for a kernel that
 * waits for the copy. One in a context of its own does not, but waits for a time slice if it is small. */
static void open_context(void) {
  if (getenv("STAND_IN_OWN_CONTEXT")) REQUIRE(!CUDA(cuCtxCreate_v2, &context, 0, 0));
  else REQUIRE(!CUDA(cuDevicePrimaryCtxRetain, &context, 0) && !CUDA(cuCtxPushCurrent_v2, context));
  REQUIRE(!CUDA(cuStreamCreate, &stream, NON_BLOCKING));
  REQUIRE(!CUDA(cuMemAllocHost_v2, &staging, STAGING_BYTES));
  REQUIRE(!CUDA(cuCtxPopCurrent_v2, &context));
}

void start_gpu(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_context);
}

static void copy(Way way, uint64_t gpu, char *host, size_t len) {
  void *popped;
  pthread_mutex_lock(&lock);
  REQUIRE(!CUDA(cuCtxPushCurrent_v2, context));
  for (size_t part; len; gpu += part, host += part, len -= part) {
    part = len < STAGING_BYTES ? len : STAGING_BYTES;
    if (way == IN) memcpy(staging, host, part);
    uint64_t to = way == IN ? gpu : (uintptr_t)staging, from = way == IN ? (uintptr_t)staging : gpu;
    REQUIRE(!CUDA(cuMemcpyAsync, to, from, part, stream) && !CUDA(cuStreamSynchronize, stream));
    if (way == OUT) memcpy(host, staging, part);
  }
  REQUIRE(!CUDA(cuCtxPopCurrent_v2, &popped));
  pthread_mutex_unlock(&lock);
}

void copy_to_gpu(uint64_t to, const void *from, size_t len) { copy(IN, to, (char *)from, len); }
void copy_from_gpu(void *to, uint64_t from, size_t len) { copy(OUT, from, to, len); }
