/* Cases that free memory the moment the plugin has let go of it. It comes from malloc, so that
 * Memcheck sees any later use, by a thread or in a system call. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "host.h"

enum { PENDING = 8, LARGE = 1 << 20 };

/* One registration, and a request on each of its parts. */
typedef struct {
  void *comm, *mhandle, *requests[PENDING];
  char *memory;
  size_t each;
  int posted;
} Side;

static Side enrol(void *comm, size_t each) {
  Side side = {.comm = comm, .memory = malloc(PENDING * each), .each = each};
  CHECK(side.memory);
  memset(side.memory, 1, PENDING * each);
  TRY(net->regMr(comm, side.memory, PENDING * each, HOST, &side.mhandle));
  return side;
}

static void post_receives(Side *side) {
  for (; side->posted < PENDING; side->posted++) {
    void *data = side->memory + side->posted * side->each, **request = &side->requests[side->posted];
    TRY(irecv(side->comm, 1, &data, &(Size){side->each}, &(int){0}, &side->mhandle, request));
    CHECK(*request);
  }
}

/* Tests each request once. Returns whether none is left to wait for. */
static bool poll_all(Side *side) {
  bool over = true;
  for (int i = 0; i < side->posted; i++) {
    int done = 0;
    int code = side->requests[i] ? net->test(side->requests[i], &done, NULL) : USAGE;
    if (code == OK && !done) over = false;
    else side->requests[i] = NULL;
  }
  return over;
}

/* Starts `count` sends, while the receiver works on them. */
static void post_sends(Side *from, Side *to, int count) {
  UNTIL(from->posted == count) {
    poll_all(to);
    char *data = from->memory + from->posted * from->each;
    TRY(isend(from->comm, data, from->each, 0, from->mhandle, &from->requests[from->posted]));
    from->posted += from->requests[from->posted] != NULL;
  }
}

static void *give_up(void *argument) {
  Side *side = argument;
  TRY(net->deregMr(side->comm, side->mhandle));
  free(side->memory);
  return NULL;
}

/* One end gives its memory up with requests pending, at each stage of each kind of message, while
 * both ends go on testing. Then both close. */
static void aborts(void) {
  Communicator communicator = start();
  const size_t sizes[] = {1000, 20000, LARGE};
  for (int round = 0; round < 36; round++) {
    Connection connection = connect_to_self(&communicator);
    size_t each = sizes[round % 3];
    Side from = enrol(connection.sender, each), to = enrol(connection.receiver, each);
    Side *quitter = round / 3 % 2 ? &from : &to, *other = quitter == &to ? &from : &to;
    post_receives(&to);
    post_sends(&from, &to, (int[]){1, 3, PENDING}[round / 12]);
    bool on_another_thread = round / 6 % 2;
    pthread_t thread;
    if (on_another_thread) TRY(pthread_create(&thread, NULL, give_up, quitter));
    else give_up(quitter);
    for (int turn = 0; turn < 20; turn++) poll_all(&from), poll_all(&to), usleep(100);
    if (on_another_thread) TRY(pthread_join(thread, NULL));
    give_up(other);
    disconnect(connection);
  }
  TRY(finalize(&communicator));
}

/* A close is enough, with no `deregMr` before it. */
static void abrupt_closes(void) {
  Communicator communicator = start();
  for (int round = 0; round < 8; round++) {
    Connection connection = connect_to_self(&communicator);
    Side from = enrol(connection.sender, LARGE), to = enrol(connection.receiver, LARGE);
    post_receives(&to);
    post_sends(&from, &to, 1 + round);
    if (round % 2) {
      TRY(net->closeSend(from.comm));
      free(from.memory);
      UNTIL(poll_all(&to));
      give_up(&to);
      TRY(net->closeRecv(to.comm));
    } else {
      TRY(net->closeRecv(to.comm));
      free(to.memory);
      UNTIL(poll_all(&from));
      give_up(&from);
      TRY(net->closeSend(from.comm));
    }
  }
  TRY(finalize(&communicator));
}

static atomic_bool stop;
static atomic_int registrations;

/* Both ends register the same range, and so share an entry of the cache. */
static void *register_until_stopped(void *argument) {
  Connection *connection = argument;
  for (; !stop; registrations++) {
    Side side = enrol(connection->sender, 512 << registrations % 4);
    void *shared;
    TRY(net->regMr(connection->receiver, side.memory, PENDING * side.each, HOST, &shared));
    TRY(net->deregMr(connection->receiver, shared));
    give_up(&side);
    usleep(100);
  }
  return NULL;
}

static void registration_race(void) {
  Communicator communicator = start();
  Connection connection = connect_to_self(&communicator);
  pthread_t thread;
  TRY(pthread_create(&thread, NULL, register_until_stopped, &connection));
  for (int round = 0; round < 10 || registrations < 300; round++) exchange(connection, 300000);
  stop = true;
  TRY(pthread_join(thread, NULL));
  disconnect(connection);
  TRY(finalize(&communicator));
}

/* Breaks the contract, to show that Memcheck notices a late write by the plugin. */
static void frees_too_early(void) {
  Communicator communicator = start();
  Connection connection = connect_to_self(&communicator);
  Side from = enrol(connection.sender, LARGE), to = enrol(connection.receiver, LARGE);
  post_receives(&to);
  free(to.memory);
  post_sends(&from, &to, PENDING);
  UNTIL(poll_all(&from) & poll_all(&to));
}

const Case teardown_cases[] = {
    {"aborts", aborts},
    {"abrupt-closes", abrupt_closes},
    {"registration-race", registration_race},
    {"frees-too-early", frees_too_early},
    {NULL, NULL},
};
