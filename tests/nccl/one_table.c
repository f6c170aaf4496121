/* A plugin that exports one table of another, so that a new NCCL binds an old version of the ABI.
 * Build it with -DVERSION=n and -DPLUGIN='"/path/to/the.so"'. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "weft_net.h"

#define PASTE(left, right) left##right
#define NUMBERED(prefix, number) PASTE(prefix, number)
#define QUOTE(text) #text
#define NAME_OF(symbol) QUOTE(symbol)
#define TABLE NUMBERED(ncclNetPlugin_v, VERSION)

NUMBERED(WeftNetV, VERSION) TABLE;

/* Linking to the plugin would not do: NCCL's dlsym would find its newer tables through us. */
__attribute__((constructor)) static void copy_table(void) {
  void *plugin = dlopen(PLUGIN, RTLD_NOW | RTLD_LOCAL);
  const NUMBERED(WeftNetV, VERSION) *table = plugin ? dlsym(plugin, NAME_OF(TABLE)) : NULL;
  if (!table) {
    fprintf(stderr, "%s\n", dlerror());
    exit(1);
  }
  TABLE = *table;
}
