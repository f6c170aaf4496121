/* Cases for the scripted plugin, which logs the calls that reach it and moves no data. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "host.h"

static char byte;

static void bad_arguments(void) {
  Communicator communicator = start();
  char handle[HANDLE_BYTES] = {0};
  void *out, *data[9] = {&byte}, *mhandles[9] = {0};
  Size sizes[9] = {1};
  int tags[9] = {0}, done = 1;
  Properties properties;
  EXPECT(ARGUMENT, net->getProperties(-1, &properties));
  EXPECT(ARGUMENT, net->getProperties(8, &properties));
  EXPECT(ARGUMENT, net->getProperties(0, NULL));
  EXPECT(ARGUMENT, net->devices(NULL));
#define REFUSED(call) \
  out = STALE; \
  EXPECT(ARGUMENT, call); \
  CHECK(!out)
  REFUSED(listen_on(&communicator, 8, handle, &out));
  REFUSED(listen_on(&communicator, 0, NULL, &out));
  REFUSED(connect_to(&communicator, -1, handle, &out));
  REFUSED(connect_to(&communicator, 0, NULL, &out));
  REFUSED(accept_from(NULL, &out));

  Connection c = connect_to_self(&communicator);
  REFUSED(net->regMr(NULL, &byte, 1, HOST, &out));
  REFUSED(net->regMr(c.sender, &byte, 1, DMABUF, &out));
  REFUSED(net->regMr(c.sender, &byte, -1, HOST, &out));
  REFUSED(isend(NULL, &byte, 1, 0, NULL, &out));
  REFUSED(isend(c.receiver, &byte, 1, 0, NULL, &out));
  REFUSED(isend(c.sender, NULL, 1, 0, NULL, &out));
  REFUSED(isend(c.sender, &byte, -1, 0, NULL, &out));
  REFUSED(irecv(c.sender, 1, data, sizes, tags, mhandles, &out));
  REFUSED(irecv(c.receiver, 0, data, sizes, tags, mhandles, &out));
  REFUSED(irecv(c.receiver, 9, data, sizes, tags, mhandles, &out));
  REFUSED(irecv(c.receiver, 1, NULL, sizes, tags, mhandles, &out));
  REFUSED(net->iflush(c.receiver, 1, data, &(int){-1}, mhandles, &out));
#if VERSION >= 9
  REFUSED(isend(c.sender, &byte, 1ul << 31, 0, NULL, &out));
  REFUSED(isend(c.sender, &byte, (1ul << 32) + 1, 0, NULL, &out));
#else
  REFUSED(irecv(c.receiver, 1, data, &(Size){-1}, tags, mhandles, &out));
#endif
  EXPECT(ARGUMENT, net->test(NULL, &done, NULL));
  CHECK(done == 0);

  /* None of that harmed the connection, and the longest message keeps its size. */
  int size = 0;
  TRY(isend(c.sender, &byte, INT_MAX, 0, NULL, &out));
  EXPECT(ARGUMENT, net->test(out, NULL, NULL));
  TRY(net->test(out, &done, &size));
  CHECK(done == 1 && size == INT_MAX);

  /* What teardown passes after a failed set-up. */
  TRY(net->deregMr(NULL, NULL));
  TRY(net->deregMr(c.sender, NULL));
  disconnect((Connection){NULL, NULL});
  TRY(net->closeListen(NULL));
  disconnect(c);
}

static void gpu_memory(void) {
  Communicator communicator = start();
  Properties p;
  TRY(net->getProperties(6, &p));
  CHECK(p.ptrSupport == (HOST | CUDA | DMABUF));
  /* This card needs forceFlush. NCCL asks more than once. */
  for (int asked = 0; asked < 2; asked++) {
    TRY(net->getProperties(7, &p));
    CHECK(p.ptrSupport == (VERSION >= 9 ? HOST | CUDA | DMABUF : HOST));
  }
  CHECK(strcmp(p.pciPath, "/sys/devices/card7") == 0);
  CHECK(p.guid == 0x1122334455667788 && p.port == 2 && p.speed == 400000 && p.latency == 3);
#if VERSION >= 9
  CHECK(p.forceFlush == 1 && p.maxP2pBytes == INT_MAX);
#endif
  Connection c = connect_to_self(&communicator);
  void *data = &byte, *mhandle, *request = STALE;
  TRY(net->regMrDmaBuf(c.receiver, data, 1ul << 32, CUDA, 4096, 1, &mhandle));
  TRY(net->iflush(c.receiver, 1, &data, &(int){0}, &mhandle, &request));
  CHECK(!request);
  TRY(net->iflush(c.receiver, 1, &data, &(int){1}, &mhandle, &request));
  int done = 0;
  TRY(net->test(request, &done, NULL));
  CHECK(done);
}

/* Two communicators with their own traffic classes; the first abandons a listener. */
static void contexts(void) {
  Communicator first, second;
  TRY(init(&first, 96));
  TRY(init(&second, -1));
  disconnect(connect_to_self(&first));
  disconnect(connect_to_self(&second));
  char handle[HANDLE_BYTES];
  void *abandoned, *kept, *comm;
  TRY(listen_on(&first, 1, handle, &abandoned));
  TRY(listen_on(&second, 2, handle, &kept));
  puts("finalizing the first");
  TRY(finalize(&first));
  TRY(finalize(&first));
  EXPECT(VERSION >= 11 ? ARGUMENT : OK, accept_from(abandoned, &comm));
  puts("finalizing the second");
  TRY(finalize(&second));
}

#if VERSION >= 9
static int device_count(void) {
  int count;
  TRY(net->devices(&count));
  return count;
}

static void fusion(void) {
  Communicator communicator = start();
  Group alone = {1, {3}}, all;
  int most = all.ndevs = sizeof all.devs / sizeof *all.devs, device;
  for (int i = 0; i < most; i++) all.devs[i] = 7 - i;
  Properties member, fused;

  TRY(net->makeVDevice(&device, &alone));
  CHECK(device == 8 && device_count() == 9);
  TRY(net->getProperties(3, &member));
  TRY(net->getProperties(8, &fused));
  CHECK(strcmp(member.name, fused.name) != 0 && fused.speed == member.speed);
  CHECK(fused.vProps.ndevs == 1 && fused.vProps.devs[0] == 3);

  for (int repeat = 0; repeat < 2; repeat++) {
    TRY(net->makeVDevice(&device, &all));
    CHECK(device == 9 && device_count() == 10);
  }
  TRY(net->getProperties(9, &fused));
  CHECK(memcmp(&fused.vProps, &all, sizeof all) == 0);

  Group refused[] = {{0, {0}}, {-1, {0}}, {most + 1, {0, 1, 2, 3}}, {2, {1, 1}}, {2, {0, 10}}};
  for (int i = 0; i < 5; i++) EXPECT(ARGUMENT, net->makeVDevice(&device, &refused[i]));
  /* NCCL 2.28.3 offers a fused device again, which is declined without a warning. */
  EXPECT(INTERNAL, net->makeVDevice(&device, &(Group){2, {3, 8}}));
  CHECK(device_count() == 10);

  char handle[HANDLE_BYTES];
  void *listener;
  TRY(listen_on(&communicator, 8, handle, &listener));
  TRY(listen_on(&communicator, 9, handle, &listener));
#if VERSION >= 11
  /* After a reload, NCCL takes whatever is counted for physical, and fuses again. */
  TRY(finalize(&communicator));
  communicator = start();
  CHECK(device_count() == 8);
  TRY(net->getProperties(9, &fused));
  TRY(net->makeVDevice(&device, &alone));
  CHECK(device == 8);
  TRY(net->makeVDevice(&device, &all));
  CHECK(device == 9 && device_count() == 10);
#endif
}

/* Prints the fused devices that exist after an offer has been declined. */
static void declined_fusion(void) {
  start();
  int physical = device_count(), device;
  EXPECT(INTERNAL, net->makeVDevice(&device, &(Group){2, {1, 4}}));
  for (device = physical; device < device_count(); device++) {
    Properties fused;
    TRY(net->getProperties(device, &fused));
    printf("fused: %d device, number %d\n", fused.vProps.ndevs, fused.vProps.devs[0]);
  }
}
#endif

/* Makes every kind of call, ignores the failures as some hosts do, and prints those. */
static void every_call(void) {
#define CALL(name, call) \
  if ((code = (call)) != OK) printf("%s returned %d\n", name, code)
  int code, done;
  Communicator communicator;
  CALL("init", init(&communicator, -1));
  if (code != OK) return;
  char handle[HANDLE_BYTES];
  void *listener, *sender, *receiver, *mhandle, *request = NULL, *data = &byte;
#if VERSION >= 9
  CALL("makeVDevice", net->makeVDevice(&done, &(Group){2, {0, 1}}));
#endif
  CALL("listen", listen_on(&communicator, 0, handle, &listener));
  CALL("connect", connect_to(&communicator, 0, handle, &sender));
  if (listener) CALL("accept", accept_from(listener, &receiver));
  CALL("closeListen", net->closeListen(listener));
  if (listener && sender && receiver) {
    CALL("regMr", net->regMr(sender, data, 1, HOST, &mhandle));
    for (int repeat = 0; repeat < 2; repeat++) {
      CALL("isend", isend(sender, data, 1, 0, mhandle, &request));
      if (request) CALL("test", net->test(request, &done, NULL));
    }
    CALL("irecv", irecv(receiver, 1, &data, &(Size){1}, &(int){0}, &mhandle, &request));
    CALL("iflush", net->iflush(receiver, 1, &data, &(int){1}, &mhandle, &request));
    CALL("deregMr", net->deregMr(sender, mhandle));
    CALL("closeSend", net->closeSend(sender));
    CALL("closeRecv", net->closeRecv(receiver));
  }
  CALL("finalize", finalize(&communicator));
}

const Case shim_cases[] = {
    {"bad-arguments", bad_arguments},
    {"gpu-memory", gpu_memory},
    {"contexts", contexts},
#if VERSION >= 9
    {"fusion", fusion},
    {"declined-fusion", declined_fusion},
#endif
    {"every-call", every_call},
    {NULL, NULL},
};
