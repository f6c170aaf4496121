/* Cases that move checked data through any plugin. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "host.h"

enum { UNWRITTEN = 0xee, MARGIN = 64, MAX_SENDS = MAX_RECEIVES * MAX_GROUP };

/* A message, and the tag that it is sent with. */
typedef struct {
  size_t size;
  int tag;
} Message;

static unsigned char pattern(int message, size_t offset) {
  return (unsigned char)((offset * 2654435761u + message * 40503u) >> 9);
}

static bool finished(void **request, int *sizes) {
  if (!*request) return false;
  int done = -1;
  TRY(net->test(*request, &done, sizes));
  CHECK(done == 0 || done == 1);
  if (done) *request = NULL;
  return done;
}

static void post_group(void *comm, const Message *messages, int width, unsigned char *slots,
                       size_t stride, void *mhandle, void **request) {
  void *data[MAX_GROUP], *mhandles[MAX_GROUP];
  Size sizes[MAX_GROUP];
  int tags[MAX_GROUP];
  for (int i = 0; i < width; i++) {
    data[i] = slots + i * stride, mhandles[i] = mhandle;
    sizes[i] = stride, tags[i] = messages[i].tag;
  }
  TRY(irecv(comm, width, data, sizes, tags, mhandles, request));
  /* The arrays were only borrowed. */
  memset(data, 0, sizeof data), memset(sizes, 0, sizeof sizes), memset(tags, 0xff, sizeof tags);
}

/* Moves `groups` receives of `width` messages, with as many in flight as the plugin takes.
 * `backwards` sends the messages of each group last first, which needs distinct tags. */
static void transfer(Connection c, const Message *messages, int groups, int width, bool backwards) {
  int count = groups * width;
  CHECK(count <= 2 * MAX_SENDS);
  size_t stride = 0;
  for (int m = 0; m < count; m++)
    if (messages[m].size + MARGIN > stride) stride = messages[m].size + MARGIN;
  unsigned char *from = map(count * stride), *to = map(count * stride);
  memset(to, UNWRITTEN, count * stride);
  for (int m = 0; m < count; m++)
    for (size_t i = 0; i < messages[m].size; i++) from[m * stride + i] = pattern(m, i);
  void *from_handle = NULL, *to_handle = NULL;
  TRY(net->regMr(c.sender, from, count * stride, HOST, &from_handle));
  TRY(net->regMr(c.receiver, to, count * stride, HOST, &to_handle));
  CHECK(from_handle && to_handle);

  void *sends[2 * MAX_SENDS] = {0}, *receives[2 * MAX_SENDS] = {0};
  int sent_size[2 * MAX_SENDS], offered = 0, sent = 0, posted = 0, received = 0;
  UNTIL(sent == count && received == groups) {
    for (; posted < groups; posted++) {
      int first = posted * width;
      post_group(c.receiver, messages + first, width, to + first * stride, stride, to_handle,
                 &receives[posted]);
      if (!receives[posted]) break;
    }
    for (; offered < count; offered++) {
      int m = backwards ? offered + width - 1 - 2 * (offered % width) : offered;
      /* An empty message may name any address, inside its registration or not. */
      void *data = messages[m].size ? from + m * stride : m % 2 ? NULL : (void *)8;
      sent_size[offered] = messages[m].size;
      TRY(isend(c.sender, data, messages[m].size, messages[m].tag, from_handle, &sends[offered]));
      if (!sends[offered]) break;
    }
    int sizes[MAX_GROUP + 1];
    memset(sizes, 0xff, sizeof sizes);
    if (sent < count && finished(&sends[sent], sizes))
      CHECK(sizes[0] == sent_size[sent++] && sizes[1] == -1);
    if (received < groups && finished(&receives[received], sizes)) {
      for (int i = 0; i < width; i++) CHECK(sizes[i] == (int)messages[received * width + i].size);
      CHECK(sizes[width] == -1);
      received++;
    }
  }

  for (int m = 0; m < count; m++)
    for (size_t i = 0; i < stride; i++)
      CHECK(to[m * stride + i] == (i < messages[m].size ? pattern(m, i) : UNWRITTEN));
  TRY(net->deregMr(c.sender, from_handle));
  TRY(net->deregMr(c.receiver, to_handle));
  munmap(from, count * stride), munmap(to, count * stride);
}

void exchange(Connection connection, size_t largest) {
  for (size_t size = largest; size > 0; size /= 13)
    transfer(connection, &(Message){size, 0}, 1, 1, false);
}

static Properties properties(int device) {
  Properties p[2];
  memset(p, 0xff, sizeof p);
  TRY(net->getProperties(device, p));
  CHECK(*(unsigned char *)&p[1] == 0xff);
  return p[0];
}

static void describe(void) {
  int count = 0;
  TRY(net->devices(&count));
  CHECK(count > 0);
  for (int device = 0; device < count; device++) {
    Properties p = properties(device);
    CHECK(*p.name && (!p.pciPath || *p.pciPath == '/') && p.ptrSupport & HOST);
    CHECK(p.speed > 0 && p.port >= 0 && p.latency >= 0 && p.maxComms > 0);
    CHECK(p.maxRecvs == MAX_GROUP);
#if VERSION >= 7
    CHECK(p.netDeviceType == 0 && p.netDeviceVersion == 0);
    CHECK(!net->getDeviceMr && !net->irecvConsumed);
#endif
#if VERSION >= 8
    CHECK(p.regIsGlobal == 0);
#endif
#if VERSION >= 9
    CHECK(p.forceFlush == 0 && p.vProps.ndevs == 1 && p.vProps.devs[0] == device);
    CHECK(p.maxP2pBytes >= 1 << 30 && p.maxP2pBytes <= INT_MAX && p.maxCollBytes == 512 << 20);
#endif
#if VERSION >= 11
    CHECK(p.maxMultiRequestSize == 1);
#endif
#if VERSION >= 12
    CHECK(p.railId == -1 && p.planeId == -1);
#endif
    printf("device %s\n", p.name);
  }
}

static void sizes(void) {
  printf("name %s\n", net->name);
  Communicator communicator = start();
  describe();
  Connection connection = connect_to_self(&communicator);
  exchange(connection, (3 << 20) + 5);
  disconnect(connection);
  TRY(finalize(&communicator));
}

/* What RCCL does and NCCL does not. */
static void rccl(void) {
  /* With AMD's AINIC this points at a channel's number. Any use of it here is a fault. */
  connect_extra = map(1);
  TRY(mprotect(connect_extra, 1, PROT_NONE));
  Communicator communicator = start();
  CHECK(properties(0).ptrSupport == HOST);
  Connection c = connect_to_self(&communicator);

  /* It does not look for DMABUF among the properties, and its offsets need not be 0. */
  enum { BYTES = 8192, OFFSET = 4096 };
  int fd = memfd_create("dma-buf", 0);
  void *data = map(BYTES), *mhandle = STALE;
  CHECK(fd >= 0);
  EXPECT(USAGE, net->regMrDmaBuf(c.sender, data, BYTES, CUDA, OFFSET, fd, &mhandle));
  CHECK(!mhandle);
  TRY(net->regMrDmaBuf(c.sender, data, BYTES, HOST, OFFSET, fd, &mhandle));
  TRY(net->deregMr(c.sender, mhandle));
  TRY(close(fd));
  for (int kind = HOST; kind <= CUDA; kind++) {
    mhandle = STALE;
    EXPECT(ARGUMENT, net->regMrDmaBuf(c.sender, data, BYTES, kind, 0, -1, &mhandle));
    CHECK(!mhandle);
  }

  exchange(c, 300000);
  disconnect(c);
  TRY(finalize(&communicator));
}

/* Empty messages, more requests than fit, and groups with distinct and with repeated tags. */
static void surprises(void) {
  Communicator communicator = start();
  Connection connection = connect_to_self(&communicator);
  Message messages[2 * MAX_SENDS];
  const size_t mixed[] = {0, 8, 0, 70001, 1000};
  for (int m = 0; m < 2 * MAX_SENDS; m++) messages[m] = (Message){0, 0};
  transfer(connection, messages, 2 * MAX_SENDS, 1, false);
  for (int m = 0; m < 2 * MAX_SENDS; m++) messages[m] = (Message){mixed[m % 5], m % MAX_GROUP - 2};
  transfer(connection, messages, MAX_RECEIVES + 8, MAX_GROUP, true);
  for (int m = 0; m < 2 * MAX_SENDS; m++) messages[m].tag = 7;
  transfer(connection, messages, MAX_RECEIVES + 8, 3, false);
  disconnect(connection);
  TRY(finalize(&communicator));
}

/* Drives one send into one receive. Returns the first error, or the size received. */
static int one_message(Connection c, void *from, Size size, void *to, Size room, int *received) {
  void *from_handle, *to_handle, *send = NULL, *receive = NULL;
  TRY(net->regMr(c.sender, from, size, HOST, &from_handle));
  TRY(net->regMr(c.receiver, to, room, HOST, &to_handle));
  int code = OK, tag = 0, sent = 0, landed = 0;
  UNTIL(code != OK || (sent && landed)) {
    if (!receive) code = irecv(c.receiver, 1, &to, &room, &tag, &to_handle, &receive);
    else if (!landed) code = net->test(receive, &landed, received);
    if (code != OK) continue;
    if (!send) code = isend(c.sender, from, size, tag, from_handle, &send);
    else if (!sent) code = net->test(send, &sent, NULL);
  }
  TRY(net->deregMr(c.sender, from_handle));
  TRY(net->deregMr(c.receiver, to_handle));
  return code;
}

static void oversize(void) {
  Communicator communicator = start();
  Connection connection = connect_to_self(&communicator);
  char *to = map(2 << 20);
  TRY(mprotect(to + (64 << 10), (2 << 20) - (64 << 10), PROT_NONE));
  EXPECT(USAGE, one_message(connection, map(1 << 20), 1 << 20, to, 64 << 10, NULL));
  disconnect(connection);
  TRY(finalize(&communicator));
}

#if VERSION >= 9
/* The advertised limit is honest: a message of that size arrives, and no larger one is cut. */
static void huge(void) {
  Communicator communicator = start();
  size_t limit = properties(0).maxP2pBytes, most = (1ul << 32) + 1;
  char *from = map(most), *to = map(most);
  /* Large pages, where they exist, make this several times quicker. */
  madvise(to, most, MADV_HUGEPAGE);
  for (size_t at = 0; at < limit; at += 9999991) from[at] = 1 + at % 101;
  from[limit - 1] = 7;
  Connection connection = connect_to_self(&communicator);
  int received = 0;
  TRY(one_message(connection, from, limit, to, limit, &received));
  CHECK(received == (int)limit && memcmp(from, to, limit + 1) == 0);
  disconnect(connection);

  const size_t refused[] = {limit + 1, 1ul << 31, most};
  for (int i = 0; i < 3; i++) {
    connection = connect_to_self(&communicator);
    int code = one_message(connection, from, refused[i], to, limit, NULL);
    CHECK(code == ARGUMENT || code == USAGE);
    disconnect(connection);
  }
  TRY(finalize(&communicator));
}
#endif

const Case traffic_cases[] = {
    {"sizes", sizes},
    {"rccl", rccl},
    {"surprises", surprises},
    {"oversize", oversize},
#if VERSION >= 9
    {"huge", huge},
#endif
    {NULL, NULL},
};
