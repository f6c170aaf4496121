/* A stand-in for NCCL: loads a plugin and calls it as ABI version VERSION does. What the plugin logs
 * goes to standard output; a failed check goes to standard error and ends the program. */
#pragma once
#include <abi.h>
#include <stdbool.h>
#include <stddef.h>

enum { OK, SYSTEM = 2, INTERNAL, ARGUMENT, USAGE, REMOTE };
enum { HOST = 1, CUDA = 2, DMABUF = 4 };
enum { HANDLE_BYTES = 128, MAX_GROUP = 8, MAX_RECEIVES = 32 };

#if VERSION >= 9
typedef size_t Size;
#else
typedef int Size;
#endif

/* What NCCL leaves in an output: never null, and never valid. */
#define STALE ((void *)1)

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition, 0))
#define EXPECT(code, call) \
  do { \
    int got = (int)(call); \
    if (got != (code)) fail(__FILE__, __LINE__, #call " == " #code, got); \
  } while (0)
#define TRY(call) EXPECT(OK, call)
/* A loop that fails rather than hangs. */
#define UNTIL(condition) for (double limit = now() + 60; !(condition); CHECK(in_time(limit)))

typedef struct {
  void *context;
  Config config;
} Communicator;

typedef struct {
  void *sender, *receiver;
} Connection;

typedef struct {
  const char *name;
  void (*run)(void);
} Case;

extern const Net *net;
/* What `connect_to` passes for the device handle. */
extern void *connect_extra;
extern const Case traffic_cases[], process_cases[], shim_cases[], teardown_cases[];

_Noreturn void fail(const char *file, int line, const char *expected, int got);
double now(void);
bool in_time(double limit);
void *map(size_t bytes);

void load(void);
void unload(void);
/* Another of the plugin's symbols, or null. */
void *find(const char *symbol);
int init(Communicator *communicator, int traffic_class);
Communicator start(void);
int finalize(Communicator *communicator);
int listen_on(Communicator *communicator, int device, void *handle, void **listener);
int connect_to(Communicator *communicator, int device, void *handle, void **comm);
int accept_from(void *listener, void **comm);
int isend(void *comm, void *data, Size size, int tag, void *mhandle, void **request);
int irecv(void *comm, int count, void **data, Size *sizes, int *tags, void **mhandles,
          void **request);

Connection connect_to_self(Communicator *communicator);
void disconnect(Connection connection);
/* Moves one checked message of each of a few sizes up to `largest`. */
void exchange(Connection connection, size_t largest);
