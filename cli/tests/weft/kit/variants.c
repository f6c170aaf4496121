// The template's fabric, changed as the variable VARIANT says. Unset, it claims GPU memory, for
// which the test passes host memory.
#define _GNU_SOURCE
#include <weft_kit.h>

static void add_device(WeftKitSetup *setup, const WeftKitDevice *device);

#pragma push_macro("WEFT_KIT_PLUGIN")
#undef WEFT_KIT_PLUGIN
#define WEFT_KIT_PLUGIN(name, table)
#define weft_kit_add_device add_device
#include "plugin.c"
#undef weft_kit_add_device
#pragma pop_macro("WEFT_KIT_PLUGIN")

static WeftKitFabric changed;
WEFT_KIT_PLUGIN("variant", changed);

static bool is(const char *variant) { return !strcmp(getenv("VARIANT") ?: "", variant); }

static void add_device(WeftKitSetup *setup, const WeftKitDevice *device) {
  WeftKitDevice copy = *device;
  copy.speed_mbps = 400000;
  copy.dmabuf = !is("unregistered");
  weft_kit_add_device(setup, &copy);
  if (is("twins")) weft_kit_add_device(setup, &copy);
}

// A key is the address of the memory, and there is room for two.
static void *registered[2];

static int register_gpu(size_t device, const WeftKitMemory *memory, void **key) {
  if (!memory->on_gpu || memory->dmabuf_fd < 0) return weft_kit_fail(EINVAL, "no GPU dma-buf");
  void **place = registered + !!registered[0];
  if (*place) return weft_kit_fail(ENOSPC, "two keys are in use");
  int status = register_memory(device, memory, key);
  *key = *place = memory->address;
  return status;
}

static void deregister(void *key) { registered[registered[0] != key] = NULL; }

static int put_gpu(void *link, const WeftKitPut *work) {
  bool sound = work->source.on_gpu && work->source.key == work->source.address;
  return sound ? put(link, work) : 1;
}

static struct { void *link; uint32_t op; } flushing;

// It clears the byte that it is given, which shows the test that it ran.
static int flush(void *link, uint32_t op, const WeftKitSpan *last) {
  *(char *)last->address = 0;
  flushing.op = op;
  flushing.link = link;
  return 0;
}

static int poll_flushes(void *link, WeftKitEvents *events) {
  if (flushing.link == link) {
    flushing.link = NULL;
    weft_kit_flushed(events, flushing.op);
  }
  return poll_link(link, events);
}

static int open_wrongly(WeftKitSetup *setup) { return is("positive") ? ENODEV : -ENODEV; }

static int listen_at_length(size_t device, void **listener, WeftKitAddress *address) {
  int status = listen_on(device, listener, address);
  address->len = WEFT_KIT_ADDRESS_BYTES + 1;
  return status;
}

__attribute__((constructor)) static void change(void) {
  changed = fabric;
  if (is("")) {
    changed.register_memory = register_gpu;
    changed.deregister_memory = deregister;
    changed.put = put_gpu;
  }
  changed.flush = is("no-flush") ? NULL : flush;
  changed.poll = poll_flushes;
  if (is("future")) changed.version++;
  if (is("no-tell")) changed.tell = NULL;
  if (is("positive") || is("unexplained")) changed.open = open_wrongly;
  if (is("long-address")) changed.listen = listen_at_length;
  if (is("unregistered")) changed.register_memory = NULL, changed.reach = NULL;
}
