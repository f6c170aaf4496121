/* A stand-in for the CUDA driver, for machines with no GPU. Each allocation is a memory file, which
 * is also its dma-buf, and is mapped so that the CPU faults on it. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, MAX_ALLOCATIONS = 64, CONTEXT = 1, DEVICE_ORDINAL = 9 };

static struct Allocation {
  uint64_t address, len;
  int file;
} allocations[MAX_ALLOCATIONS];
static int count;

static struct Allocation *find(uint64_t address) {
  for (int index = 0; index < count; index++)
    if (address - allocations[index].address < allocations[index].len) return &allocations[index];
  return NULL;
}

int cuMemAlloc_v2(uint64_t *address, size_t len) {
  int file = memfd_create("gpu", MFD_CLOEXEC);
  if (count == MAX_ALLOCATIONS || ftruncate(file, len)) return INVALID_VALUE;
  *address = (uintptr_t)mmap(NULL, len, PROT_NONE, MAP_SHARED, file, 0);
  allocations[count++] = (struct Allocation){*address, len, file};
  return 0;
}

int cuMemFree_v2(uint64_t address) {
  struct Allocation *allocation = find(address);
  munmap((void *)address, allocation->len);
  allocation->len = 0;
  return close(allocation->file);
}

int cuMemcpy(uint64_t to, uint64_t from, size_t len) {
  struct Allocation *written = find(to), *read = find(from);
  ssize_t moved = written ? pwrite(written->file, (void *)from, len, to - written->address)
                          : pread(read->file, (void *)to, len, from - read->address);
  return moved == (ssize_t)len ? 0 : INVALID_VALUE;
}

int cuMemGetHandleForAddressRange(int *fd, uint64_t address, size_t, int, uint64_t) {
  return *fd = dup(find(address)->file), 0;
}

int cuPointerGetAttribute(void *value, int attribute, uint64_t address) {
  /* Plain pages then stand for memory from cuMemCreate, which belongs to no context. */
  const char *modes = getenv("STAND_IN_GPU");
  int is_mapped = modes && strstr(modes, "mapped") && (attribute == CONTEXT || attribute == DEVICE_ORDINAL);
  if (!find(address) && !is_mapped) return INVALID_VALUE;
  if (attribute == CONTEXT) *(void **)value = find(address) ? allocations : NULL;
  else *(unsigned *)value = attribute == DEVICE_ORDINAL ? 0 : 2;
  return 0;
}

int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int *version) { return *version = 12080, 0; }
int cuDeviceGetCount(int *gpus) { return *gpus = 1, 0; }
int cuDeviceGet(int *gpu, int ordinal) { return *gpu = ordinal, 0; }
int cuDeviceGetAttribute(int *value, int, int) { return *value = !!getenv("STAND_IN_HOST_FLUSH"), 0; }
int cuFlushGPUDirectRDMAWrites(int, int) {
  void (*flush)(void) = dlsym(dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD), "flush_every_card");
  return flush(), puts("the driver flushed"), 0;
}
int cuCtxGetCurrent(void **context) { return *context = allocations, 0; }
int cuDevicePrimaryCtxRetain(void **context, int) { return *context = allocations, 0; }
int cuCtxPushCurrent_v2(void *) { return 0; }
int cuCtxPopCurrent_v2(void **) { return 0; }
int cuMemAllocHost_v2(void **address, size_t len) { return !(*address = malloc(len)); }
int cuStreamCreate(void **stream, unsigned) { return *stream = allocations, 0; }
int cuMemcpyAsync(uint64_t to, uint64_t from, size_t len, void *) { return cuMemcpy(to, from, len); }
