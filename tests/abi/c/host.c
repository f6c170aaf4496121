#include "host.h"

#include <dlfcn.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

const Net *net;
void *connect_extra;
static const char *path;
static void *library;

void fail(const char *file, int line, const char *expected, int got) {
  fprintf(stderr, "%s:%d: v%d: expected %s, got %d\n", file, line, VERSION, expected, got);
  _Exit(1);
}

double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

bool in_time(double limit) {
  sched_yield();
  return now() < limit;
}

void *map(size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  CHECK(memory != MAP_FAILED);
  return memory;
}

/* Like NCCL under NCCL_DEBUG=INFO, this cuts long lines and hides those not flagged INIT. */
static void logger(LogLevel level, unsigned long flags, const char *file, int line,
                   const char *format, ...) {
  char text[900];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  CHECK(file && line >= 0 && (level == 2 || level == 3));
  if (flags & 1) printf("%s %s\n", level == 2 ? "WARN" : "INFO", text);
}

void load(void) {
  library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library) fail(__FILE__, __LINE__, dlerror(), 0);
  char symbol[32];
  snprintf(symbol, sizeof symbol, "ncclNetPlugin_v%d", VERSION);
  CHECK((net = dlsym(library, symbol)));
}

void unload(void) { TRY(dlclose(library)); }

void *find(const char *symbol) { return dlsym(library, symbol); }

int init(Communicator *communicator, int traffic_class) {
  communicator->config.trafficClass = traffic_class;
  communicator->context = NULL;
#if VERSION >= 11
  Config borrowed = communicator->config;
  int code = net->init(&communicator->context, 0x5eed, &borrowed, logger, NULL);
  memset(&borrowed, 0x55, sizeof borrowed);
  return code;
#elif VERSION == 10
  return net->init(logger, NULL);
#else
  return net->init(logger);
#endif
}

Communicator start(void) {
  Communicator communicator;
  TRY(init(&communicator, -1));
  return communicator;
}

int finalize([[maybe_unused]] Communicator *communicator) {
#if VERSION >= 11
  return net->finalize(communicator->context);
#else
  return OK;
#endif
}

int listen_on([[maybe_unused]] Communicator *communicator, int device, void *handle,
              void **listener) {
#if VERSION >= 11
  return net->listen(communicator->context, device, handle, listener);
#else
  return net->listen(device, handle, listener);
#endif
}

int connect_to([[maybe_unused]] Communicator *communicator, int device, void *handle, void **comm) {
#if VERSION >= 11
  return net->connect(communicator->context, device, handle, comm, connect_extra);
#elif VERSION == 10
  return net->connect(device, &communicator->config, handle, comm, connect_extra);
#elif VERSION >= 7
  return net->connect(device, handle, comm, connect_extra);
#else
  return net->connect(device, handle, comm);
#endif
}

int accept_from(void *listener, void **comm) {
#if VERSION >= 7
  DeviceHandle offload, *untouched = &offload;
  int code = net->accept(listener, comm, &untouched);
  CHECK(untouched == &offload);
  return code;
#else
  return net->accept(listener, comm);
#endif
}

int isend(void *comm, void *data, Size size, int tag, void *mhandle, void **request) {
  *request = STALE;
#if VERSION >= 10
  int code = net->isend(comm, data, size, tag, mhandle, NULL, request);
#else
  int code = net->isend(comm, data, size, tag, mhandle, request);
#endif
  CHECK(code == OK ? *request != STALE : !*request);
  return code;
}

int irecv(void *comm, int count, void **data, Size *sizes, int *tags, void **mhandles,
          void **request) {
  /* Also NCCL's marker for an optional completion. */
  *request = STALE;
#if VERSION >= 10
  int code = net->irecv(comm, count, data, sizes, tags, mhandles, NULL, request);
#else
  int code = net->irecv(comm, count, data, sizes, tags, mhandles, request);
#endif
  CHECK(code == OK ? *request != STALE : !*request);
  return code;
}

Connection connect_to_self(Communicator *communicator) {
  _Alignas(8) char written[1 + HANDLE_BYTES + 1], copy[3 + HANDLE_BYTES];
  memset(written, 0x55, sizeof written);
  void *listener = NULL;
  TRY(listen_on(communicator, 0, written + 1, &listener));
  CHECK(listener && written[0] == 0x55 && written[1 + HANDLE_BYTES] == 0x55);
  memcpy(copy + 3, written + 1, HANDLE_BYTES);

  Connection connection = {NULL, NULL};
  UNTIL(connection.sender && connection.receiver) {
    if (!connection.sender) {
      connection.sender = STALE;
      TRY(connect_to(communicator, 0, copy + 3, &connection.sender));
    }
    if (!connection.receiver) {
      connection.receiver = STALE;
      TRY(accept_from(listener, &connection.receiver));
      if (connection.receiver) TRY(net->closeListen(listener));
    }
    CHECK(connection.sender != STALE && connection.receiver != STALE);
  }
  return connection;
}

void disconnect(Connection connection) {
  TRY(net->closeSend(connection.sender));
  TRY(net->closeRecv(connection.receiver));
}

int main(int argc, char **argv) {
  setvbuf(stdout, NULL, _IOLBF, 0);
  const Case *lists[] = {traffic_cases, process_cases, shim_cases, teardown_cases};
  for (size_t list = 0; argc == 3 && list < sizeof lists / sizeof *lists; list++) {
    for (const Case *c = lists[list]; c->name; c++) {
      if (strcmp(c->name, argv[2]) != 0) continue;
      path = argv[1];
      load();
      c->run();
      return 0;
    }
  }
  fprintf(stderr, "usage: driver PLUGIN CASE\n");
  return 2;
}
