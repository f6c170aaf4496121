/* A small, correct net plugin over local sockets, with one deliberate fault: the one that the
 * variable FAULT names. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "weft_net.h"

enum { GROUP = 4, REQUESTS = 128 };

typedef struct {
  int size, tag;
  const char *source;
} Header;

/* A message that is arriving, or that waits for its buffer. */
typedef struct Message {
  Header header;
  size_t got;
  struct Message *next;
  char bytes[];
} Message;

typedef struct {
  struct Comm *comm;
  int live, count, open;
  char *data[GROUP];
  int room[GROUP], tag[GROUP], size[GROUP];
  size_t written;
} Request;

typedef struct Comm {
  int fd, sends, ended;
  unsigned posted, finished;
  Request requests[REQUESTS];
  Header header;
  size_t header_got;
  Message *arriving, *waiting;
} Comm;

static const char *chosen = "";
static WeftLogger logger;
static int finalized;

static int fault(const char *name) { return strcmp(chosen, name) == 0; }

static void *nap_for_ever(void *unused) {
  for (;;) usleep(1000);
  return unused;
}

static void leave_a_thread(void) {
  pthread_t thread;
  pthread_create(&thread, NULL, nap_for_ever, NULL);
}

static WeftCode init(void **context, uint64_t id, WeftCommConfig *config, WeftLogger log,
                     WeftProfilerCallback profiler) {
  if (getenv("FAULT")) chosen = getenv("FAULT");
  logger = log, finalized = 0, *context = &finalized;
  if (fault("init-crashes")) abort();
  if (fault("init-fails")) {
    logger(WEFT_LOG_WARN, 0, __FILE__, __LINE__, "no card in %s %d", "slot", 7);
    return WEFT_SYSTEM_ERROR;
  }
  if (fault("rude")) puts("a line on stdout"), fflush(stdout);
  if (fault("thread-leak")) leave_a_thread();
  return WEFT_SUCCESS;
}

static WeftCode finalize(void *context) {
  finalized = 1;
  return WEFT_SUCCESS;
}

static WeftCode devices(int *count) {
  *count = 2;
  return WEFT_SUCCESS;
}

static WeftCode properties(int device, WeftPropertiesV11 *out) {
  int speed = out->speed;
  *out = (WeftPropertiesV11){.name = device && !fault("same-name") ? "second" : "first",
                             .ptrSupport = WEFT_PTR_HOST,
                             .speed = fault("unset-property") ? speed : 1000,
                             .maxRecvs = GROUP,
                             .maxP2pBytes = 1 << 30};
  if (fault("rude") && device == 0) out->name = "<script>\x1b[2J&\"";
  return WEFT_SUCCESS;
}

static Comm *new_comm(int fd, int sends) {
  Comm *comm = calloc(1, sizeof *comm);
  comm->fd = fd, comm->sends = sends;
  return comm;
}

static WeftCode listen_(void *context, int device, void *handle, void **listener) {
  int fd = socket(AF_UNIX, SOCK_STREAM | (fault("blocking-accept") ? 0 : SOCK_NONBLOCK), 0);
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  socklen_t len = sizeof address;
  /* With no name, the kernel picks one of six bytes. */
  if (bind(fd, (void *)&address, sizeof(sa_family_t)) || listen(fd, 1)) return WEFT_SYSTEM_ERROR;
  getsockname(fd, (void *)&address, &len);
  memset(handle, 0, WEFT_HANDLE_BYTES + (fault("long-handle") ? 8 : 0));
  memcpy(handle, &address, len);
  *listener = new_comm(fd, 0);
  return WEFT_SUCCESS;
}

static WeftCode connect_(void *context, int device, void *handle, void **comm,
                         WeftDeviceHandle **_) {
  if (fault("in-progress")) return WEFT_IN_PROGRESS;
  int fd = socket(AF_UNIX, SOCK_STREAM, 0);
  char welcome;
  if (connect(fd, handle, sizeof(sa_family_t) + 6)) return WEFT_REMOTE_ERROR;
  if (fault("blocking-connect")) recv(fd, &welcome, 1, 0);
  *comm = new_comm(fd, 1);
  return WEFT_SUCCESS;
}

static WeftCode accept_(void *listener, void **comm, WeftDeviceHandle **_) {
  int fd = accept(((Comm *)listener)->fd, NULL, NULL);
  if (fd < 0) return errno == EAGAIN ? WEFT_SUCCESS : WEFT_SYSTEM_ERROR;
  if (fault("blocking-connect")) send(fd, "", 1, MSG_NOSIGNAL);
  *comm = new_comm(fd, 0);
  return WEFT_SUCCESS;
}

static WeftCode reg_mr(void *comm, void *data, size_t len, int kind, void **mhandle) {
  *mhandle = NULL;
  if (fault("aligned-only") && (uintptr_t)data % 4096) return WEFT_INVALID_ARGUMENT;
  if (fault("one-thread") && gettid() != getpid()) return WEFT_INTERNAL_ERROR;
  return WEFT_SUCCESS;
}

static WeftCode dereg_mr(void *comm, void *mhandle) { return WEFT_SUCCESS; }

static Request *post(Comm *comm, int count, void **data, size_t *sizes, int *tags) {
  Request *request = &comm->requests[comm->posted % REQUESTS];
  if (request->live) return NULL;
  request->comm = comm, request->live = 1, request->written = 0;
  request->count = request->open = count;
  for (int i = 0; i < count; i++) {
    request->data[i] = data[i], request->room[i] = sizes[i], request->tag[i] = tags[i];
    request->size[i] = comm->sends ? (int)sizes[i] : -1;
  }
  comm->posted++;
  return request;
}

static void push(Comm *comm) {
  for (; comm->finished != comm->posted; comm->finished++) {
    Request *request = &comm->requests[comm->finished % REQUESTS];
    Header header = {request->size[0], request->tag[0], request->data[0]};
    while (request->written < sizeof header + header.size) {
      size_t at = request->written, body = at - sizeof header;
      int flags = MSG_DONTWAIT | MSG_NOSIGNAL;
      ssize_t sent = at < sizeof header
                         ? send(comm->fd, (char *)&header + at, sizeof header - at, flags)
                         : send(comm->fd, request->data[0] + body, header.size - body, flags);
      if (sent < 0) {
        comm->ended = errno != EAGAIN;
        return;
      }
      request->written += sent;
    }
    request->open = 0;
  }
}

/* Whether all of `len` has now been read. */
static int fill(Comm *comm, void *into, size_t len, size_t *got) {
  while (*got < len) {
    ssize_t count = recv(comm->fd, (char *)into + *got, len - *got, MSG_DONTWAIT);
    if (count <= 0) {
      comm->ended = !fault("deaf") && (count == 0 || errno != EAGAIN);
      return 0;
    }
    *got += count;
  }
  return 1;
}

static void pull(Comm *comm) {
  while (fill(comm, &comm->header, sizeof(Header), &comm->header_got)) {
    if (!comm->arriving) comm->arriving = calloc(1, sizeof(Message) + comm->header.size);
    Message *message = comm->arriving, **place = &comm->waiting;
    message->header = comm->header;
    if (!fill(comm, message->bytes, message->header.size, &message->got)) return;
    while (*place && !fault("reorder")) place = &(*place)->next;
    message->next = *place, *place = message;
    comm->arriving = NULL, comm->header_got = 0;
  }
}

static void copy(Request *request, int i, Message *message) {
  int size = message->header.size < request->room[i] ? message->header.size : request->room[i];
  char *data = request->data[i];
  if (fault("scratch") && size == 4096) memset(data, 0, size), usleep(100000);
  memcpy(data, fault("reads-late") ? message->header.source : message->bytes, size);
  if (fault("wrong-bytes") && size > 100000) data[size / 2] ^= 1;
  if (fault("overrun") && size % 2) data[size] = 0;
  if (fault("pads") && size < request->room[i]) data[size] = 0;
  request->size[i] = fault("wrong-size") ? request->room[i] : size;
  request->open--;
}

static WeftCode deliver(Request *request) {
  for (int i = 0; i < request->count; i++) {
    Message **place = &request->comm->waiting, *message;
    while (*place && (*place)->header.tag != request->tag[i] && !fault("swapped-tags"))
      place = &(*place)->next;
    if (request->size[i] >= 0 || !(message = *place)) continue;
    if (message->header.size > request->room[i] && !fault("truncates")) return WEFT_INVALID_USAGE;
    copy(request, i, message);
    *place = message->next;
    free(message);
  }
  return WEFT_SUCCESS;
}

static WeftCode isend(void *opaque, void *data, size_t size, int tag, void *mhandle, void *phandle,
                      void **request) {
  Comm *comm = opaque;
  if (fault("crash") && size == 0) *(volatile int *)(size + 8) = 0;
  if (fault("stale-request") && comm->posted - comm->finished >= 2) return WEFT_SUCCESS;
  *request = post(comm, 1, &data, &size, &tag);
  return WEFT_SUCCESS;
}

static WeftCode irecv(void *comm, int count, void **data, size_t *sizes, int *tags, void **mhandles,
                      void **phandles, void **request) {
  *request = post(comm, count, data, sizes, tags);
  return WEFT_SUCCESS;
}

static WeftCode test(void *opaque, int *done, int *sizes) {
  Request *request = opaque;
  Comm *comm = request->comm;
  if (fault("hang")) pause();
  if (fault("shared-context") && finalized) return WEFT_INTERNAL_ERROR;
  if (!fault("unset-done")) *done = 0;
  comm->sends ? push(comm) : pull(comm);
  WeftCode code = comm->sends ? WEFT_SUCCESS : deliver(request);
  if (code != WEFT_SUCCESS) return code;
  if (request->open && !(comm->sends && fault("early-done")))
    return comm->ended ? WEFT_REMOTE_ERROR : WEFT_SUCCESS;
  if (fault("loses-empty") && request->size[0] == 0) return WEFT_SUCCESS;
  if ((sizes || fault("needs-sizes")) && !fault("no-sizes"))
    memcpy(sizes, request->size, request->count * sizeof(int));
  *done = 1, request->live = 0;
  return WEFT_SUCCESS;
}

static WeftCode close_(void *opaque) {
  Comm *comm = opaque;
  if (!comm) return WEFT_SUCCESS;
  for (Request *request = comm->requests; request < comm->requests + REQUESTS; request++) {
    if (request->live && fault("close-refuses")) return WEFT_INTERNAL_ERROR;
    if (request->live && !comm->sends && fault("write-after-deregister")) request->data[0][0] = 0;
  }
  if (!fault("descriptor-leak")) close(comm->fd);
  while (comm->waiting) {
    Message *first = comm->waiting;
    comm->waiting = first->next;
    free(first);
  }
  free(comm->arriving), free(comm);
  return WEFT_SUCCESS;
}

/* With the fault "nothing", these take over: every message is done at once, and none moves. */
static WeftCode send_nothing(void *comm, void *data, size_t size, int tag, void *mhandle,
                             void *phandle, void **request) {
  *request = comm;
  return WEFT_SUCCESS;
}

static WeftCode receive_nothing(void *comm, int count, void **data, size_t *sizes, int *tags,
                                void **mhandles, void **phandles, void **request) {
  *request = comm;
  return WEFT_SUCCESS;
}

static WeftCode test_nothing(void *request, int *done, int *sizes) {
  *done = 1;
  return WEFT_SUCCESS;
}

static WeftCode init_and_patch(void **context, uint64_t id, WeftCommConfig *config, WeftLogger log,
                               WeftProfilerCallback profiler);

WeftNetV11 ncclNetPlugin_v11 = {.name = "faulty",
                                .init = init_and_patch,
                                .devices = devices,
                                .getProperties = properties,
                                .listen = listen_,
                                .connect = connect_,
                                .accept = accept_,
                                .regMr = reg_mr,
                                .deregMr = dereg_mr,
                                .isend = isend,
                                .irecv = irecv,
                                .test = test,
                                .closeSend = close_,
                                .closeRecv = close_,
                                .closeListen = close_,
                                .finalize = finalize};

/* Some real plugins, too, rewrite their table in `init`. */
static WeftCode init_and_patch(void **context, uint64_t id, WeftCommConfig *config, WeftLogger log,
                               WeftProfilerCallback profiler) {
  WeftCode code = init(context, id, config, log, profiler);
  if (fault("nothing")) {
    ncclNetPlugin_v11.isend = send_nothing;
    ncclNetPlugin_v11.irecv = receive_nothing;
    ncclNetPlugin_v11.test = test_nothing;
  }
  return code;
}
