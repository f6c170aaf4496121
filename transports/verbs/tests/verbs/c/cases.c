/* Cases for the stand-in for NCCL in tests/abi/c, for devices that need memory registered. */
#define _GNU_SOURCE
#include "host.h"

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#define DRIVER(name, ...) ((int (*)(__VA_ARGS__))driver(#name))

enum { BYTES = 4 << 20 };

/* A buffer at one end of a connection. */
typedef struct {
  char *data;
  void *key;
} End;

static Connection connect_devices(Communicator *communicator, int from, int to) {
  char handle[HANDLE_BYTES];
  void *listener;
  Connection connection = {NULL, NULL};
  TRY(listen_on(communicator, to, handle, &listener));
  UNTIL(connection.sender && connection.receiver) {
    if (!connection.sender) TRY(connect_to(communicator, from, handle, &connection.sender));
    if (!connection.receiver) TRY(accept_from(listener, &connection.receiver));
  }
  TRY(net->closeListen(listener));
  return connection;
}

static void await(void *request) {
  int done = 0;
  UNTIL(done) TRY(net->test(request, &done, NULL));
}

static void transfer(Connection connection, End from, End to, Size size) {
  void *send = NULL, *receive, *data = to.data;
  int tag = 0, sent = 0, received = 0, len = 0;
  TRY(irecv(connection.receiver, 1, &data, &size, &tag, &to.key, &receive));
  UNTIL(sent && received) {
    if (!send) TRY(isend(connection.sender, from.data, size, tag, from.key, &send));
    if (send && !sent) TRY(net->test(send, &sent, NULL));
    if (!received) TRY(net->test(receive, &received, &len));
  }
  CHECK((Size)len == size);
}

static End host_end(void *comm) {
  End end = {map(BYTES), NULL};
  TRY(net->regMr(comm, end.data, BYTES, HOST, &end.key));
  return end;
}

static char *pattern(size_t seed) {
  char *bytes = map(BYTES);
  for (size_t at = 0; at < BYTES; at++) bytes[at] = (at + seed) % 251 + 1;
  return bytes;
}

static int count_devices(void) {
  int count;
  TRY(net->devices(&count));
  return count;
}

static void devices(void) {
  Communicator communicator;
  int code = init(&communicator, -1);
  if (code != OK) printf("init failed with %d\n", code);
  for (int device = 0; code == OK && device < count_devices(); device++) {
    Properties it;
    TRY(net->getProperties(device, &it));
    printf("device %s speed=%d port=%d guid=%" PRIx64 " memory=%d pci=%s\n", it.name, it.speed,
           it.port, it.guid, it.ptrSupport, it.pciPath ?: "none");
    printf("  %s: rail=%d plane=%d flush=%d\n", it.name, it.railId, it.planeId, it.forceFlush);
  }
}

/* From the first device to the last, in traffic class 104. */
static void across(void) {
  Communicator communicator;
  TRY(init(&communicator, 104));
  Connection connection = connect_devices(&communicator, 0, count_devices() - 1);
  End from = host_end(connection.sender), to = host_end(connection.receiver);
  for (Size size = 1; size < BYTES; size = 7 * size + 3) {
    for (Size at = 0; at < size; at++) from.data[at] = (at + size) % 251 + 1;
    transfer(connection, from, to, size);
    CHECK(!memcmp(from.data, to.data, size) && !to.data[size]);
  }
}

static End part_of(void *comm, End whole, size_t offset, size_t len) {
  End part = {whole.data + offset, NULL};
  TRY(net->regMr(comm, part.data, len, HOST, &part.key));
  return part;
}

/* Receives into parts of a registered range, before and after its second half is mapped afresh. Their
 * lengths tell them apart in the journal. */
static void parts(void) {
  enum { BRIEF = 70001, LASTING, REMAPPED, HALF = BYTES / 2 };
  Communicator communicator = start();
  Connection connection = connect_devices(&communicator, 0, 0);
  void *comm = connection.receiver;
  End from = host_end(connection.sender), whole = host_end(comm);
  memcpy(from.data, pattern(1), BYTES);
  End brief = part_of(comm, whole, 3, BRIEF), lasting = part_of(comm, whole, HALF / 2, LASTING);
  transfer(connection, from, brief, BRIEF);
  CHECK(!memcmp(from.data, brief.data, BRIEF));
  TRY(net->deregMr(comm, brief.key));

  void *send = NULL, *receive, *data = lasting.data;
  Size size = LASTING;
  int tag = 0, sent = 0, received = 0;
  TRY(irecv(comm, 1, &data, &size, &tag, &lasting.key, &receive));
  TRY(net->deregMr(comm, whole.key));
  const int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
  CHECK(mmap(whole.data + HALF, HALF, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED);
  UNTIL(sent && received) {
    if (!send) TRY(isend(connection.sender, from.data, size, tag, from.key, &send));
    if (send && !sent) TRY(net->test(send, &sent, NULL));
    if (!received) TRY(net->test(receive, &received, NULL));
  }
  CHECK(!memcmp(from.data, lasting.data, LASTING));

  End remapped = part_of(comm, whole, HALF, REMAPPED);
  transfer(connection, from, remapped, REMAPPED);
  CHECK(!memcmp(from.data, remapped.data, REMAPPED));
}

/* The only function in which instructions are counted. Each round posts `depth` receives, offers as
 * many sends, and tests them all in order. */
__attribute__((noinline, noclone)) void measured(Connection connection, End from, End to, int rounds,
                                                 int depth) {
  for (Size size = 8; rounds--;) {
    void *sends[MAX_RECEIVES], *receives[MAX_RECEIVES];
    int tag = 0, len = 0, done, offered = 0, received = 0, sent = 0;
    for (int index = 0; index < depth; index++) {
      void *data = to.data + index * size;
      TRY(irecv(connection.receiver, 1, &data, &size, &tag, &to.key, &receives[index]));
    }
    while (sent < depth || received < depth) {
      for (; offered < depth; offered++) {
        TRY(isend(connection.sender, from.data, size, tag, from.key, &sends[offered]));
        if (!sends[offered]) break;
      }
      for (done = 1; done && received < depth; received += done)
        TRY(net->test(receives[received], &done, &len));
      for (done = 1; done && sent < offered; sent += done) TRY(net->test(sends[sent], &done, NULL));
    }
    CHECK(len == 8);
  }
}

static void cost(void) {
  Communicator communicator = start();
  Connection connection = connect_devices(&communicator, 0, 0);
  End from = host_end(connection.sender), to = host_end(connection.receiver);
  int depth = atoi(getenv("DEPTH"));
  transfer(connection, from, to, 8);
  measured(connection, from, to, atoi(getenv("MESSAGES")) / depth, depth);
}

static void *driver(const char *name) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW), *function = library ? dlsym(library, name) : NULL;
  if (!function) fail(__FILE__, __LINE__, "a CUDA driver", 0);
  return function;
}

/* Requires `line` of the software NIC, if that is what runs. */
static void journal_has(const char *line) {
  if (!getenv("STAND_IN_JOURNAL")) return;
  FILE *journal = fopen(getenv("STAND_IN_JOURNAL"), "r");
  char entry[256];
  bool found = false;
  while (!found && fgets(entry, sizeof entry, journal)) found = !strcmp(entry, line);
  if (!found) fail(__FILE__, __LINE__, line, 0);
  printf("  the stand-in saw: %s", line);
  fclose(journal);
}

/* Registers all but the first page of a new allocation, so that the offset matters. */
static End gpu_end(void *comm, int mode) {
  const unsigned access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                          IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING;
  const size_t skipped = sysconf(_SC_PAGESIZE), len = BYTES - skipped;
  char *base, line[256];
  TRY(DRIVER(cuMemAlloc_v2, void *, size_t)(&base, BYTES));
  End end = {base + skipped, NULL};
  if (mode == DMABUF) {
    int fd;
    struct stat file;
    TRY(DRIVER(cuMemGetHandleForAddressRange, int *, void *, size_t, int, uint64_t)(&fd, base, BYTES, 1, 0));
    TRY(fstat(fd, &file));
    TRY(net->regMrDmaBuf(comm, end.data, len, CUDA, skipped, fd, &end.key));
    TRY(close(fd));
    sprintf(line, "dmabuf inode=%ju offset=%zu address=%p length=%zu access=%#x\n",
            (uintmax_t)file.st_ino, skipped, end.data, len, access);
  } else {
    TRY(net->regMr(comm, end.data, len, CUDA, &end.key));
    sprintf(line, "pointer address=%p length=%zu access=%#x\n", end.data, len, access);
  }
  journal_has(line);
  return end;
}

static void gpu_to_gpu(Communicator *communicator, int device, int mode) {
  int (*move)(void *, const void *, size_t) = driver("cuMemcpy");
  Connection connection = connect_devices(communicator, device, device);
  End from = gpu_end(connection.sender, mode), to = gpu_end(connection.receiver, mode);
  char *arrived = map(BYTES), line[256];
  for (int size = 8; size <= BYTES / 2; size *= 64) {
    char *sent = pattern(size);
    void *flush, *data = to.data;
    /* Reading it back also waits for the copy. */
    TRY(move(from.data, sent, size) || move(arrived, from.data, size));
    transfer(connection, from, to, size);
    /* The stand-in shows nothing before the flush, which is what makes this a test of it. */
    if (getenv("STAND_IN_JOURNAL")) CHECK(!move(arrived, to.data, size) && memcmp(arrived, sent, size));
    TRY(net->iflush(connection.receiver, 1, &data, &size, &to.key, &flush));
    CHECK(flush);
    await(flush);
    TRY(move(arrived, to.data, size));
    CHECK(!memcmp(arrived, sent, size));
  }
  sprintf(line, "read address=%p loopback=1\n", to.data);
  journal_has(line);
  TRY(net->deregMr(connection.sender, from.key) || net->deregMr(connection.receiver, to.key));
  disconnect(connection);
}

/* On each device and in each mode that it claims, sends GPU memory to GPU memory and checks it. */
static void gpudirect(void) {
  void *context;
  TRY(DRIVER(cuInit, unsigned)(0));
  TRY(DRIVER(cuDevicePrimaryCtxRetain, void **, int)(&context, 0));
  TRY(DRIVER(cuCtxPushCurrent_v2, void *)(context));
  Communicator communicator = start();
  int verified = 0;
  for (int device = 0; device < count_devices(); device++) {
    Properties it;
    TRY(net->getProperties(device, &it));
    for (int mode = DMABUF; mode >= CUDA; mode /= 2) {
      if (it.ptrSupport & mode) gpu_to_gpu(&communicator, device, mode), verified++;
      printf("%s through %s: %s\n", it.name, mode == CUDA ? "nvidia-peermem" : "dma-buf",
             it.ptrSupport & mode ? "verified" : "not available");
    }
  }
  TRY(finalize(&communicator));
  CHECK(verified > 0);
}

/* Sends from a dma-buf to host memory, however the plugin has registered it. */
static void from_dmabuf(void) {
  Communicator communicator = start();
  Connection connection = connect_devices(&communicator, 0, 0);
  End from, to = host_end(connection.receiver);
  char *sent = pattern(0);
  int fd;
  TRY(DRIVER(cuMemAlloc_v2, void *, size_t)(&from.data, BYTES));
  TRY(DRIVER(cuMemcpy, void *, void *, size_t)(from.data, sent, BYTES));
  TRY(DRIVER(cuMemGetHandleForAddressRange, int *, void *, size_t, int, uint64_t)(&fd, from.data, BYTES, 1, 0));
  TRY(net->regMrDmaBuf(connection.sender, from.data, BYTES, CUDA, 0, fd, &from.key));
  transfer(connection, from, to, BYTES);
  CHECK(!memcmp(sent, to.data, BYTES));
  puts("the bytes arrived");
}

/* Breaks every link of this process, by ending its side channel. */
static void end_side_channels(void) {
  for (int fd = 3; fd < 256; fd++) {
    struct sockaddr_storage peer;
    socklen_t len = sizeof peer;
    if (!getpeername(fd, (void *)&peer, &len) && peer.ss_family != AF_UNIX) shutdown(fd, SHUT_RDWR);
  }
}

/* Loses the link between a receive and its flush, and the port too if UNPLUG names its state. */
static void flush_after_failover(void) {
  Communicator communicator = start();
  Connection connection = connect_devices(&communicator, 0, 0);
  End from = gpu_end(connection.sender, DMABUF), to = gpu_end(connection.receiver, DMABUF);
  void *flush, *data = to.data;
  int size = 4096, done = 0, code = OK;
  transfer(connection, from, to, size);
  end_side_channels();
  /* Both ends notice while they are idle, and the next message shows that they have recovered. */
  sleep(2);
  transfer(connection, from, to, size);
  if (getenv("UNPLUG")) {
    /* A running card must not find the file empty. */
    char draft[1024];
    snprintf(draft, sizeof draft, "%s.draft", getenv("UNPLUG"));
    FILE *state = fopen(draft, "w");
    CHECK(state && fputs("1: DOWN", state) >= 0 && !fclose(state));
    CHECK(!rename(draft, getenv("UNPLUG")));
  }
  TRY(net->iflush(connection.receiver, 1, &data, &size, &to.key, &flush));
  UNTIL(done || code != OK) code = net->test(flush, &done, NULL);
  printf("the flush ended with %d\n", code);
}

const Case traffic_cases[] = {
    {"parts", parts},
    {"devices", devices},     {"across", across}, {"cost", cost},
    {"gpudirect", gpudirect}, {"flush_after_failover", flush_after_failover},
    {"from_dmabuf", from_dmabuf}, {NULL, NULL}};
const Case process_cases[] = {{NULL, NULL}}, shim_cases[] = {{NULL, NULL}};
const Case teardown_cases[] = {{NULL, NULL}};
