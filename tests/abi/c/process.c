/* Cases about living in someone else's process: loading, leaving and the environment. */
#include <dirent.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "host.h"

static void use(Communicator *communicator) {
  Connection connection = connect_to_self(communicator);
  exchange(connection, 300000);
  disconnect(connection);
}

static int entries(const char *path) {
  DIR *directory = opendir(path);
  CHECK(directory);
  int count = 0;
  while (readdir(directory)) count++;
  closedir(directory);
  return count;
}

static void reload(void) {
  for (int round = 0; round < 100; round++) {
    Communicator communicator = start();
    use(&communicator);
    TRY(finalize(&communicator));
    const Net *before = net;
    unload();
    CHECK(*before->name);
    load();
  }
  /* Bounds that any leak of one a round passes. Closes finish in the background. */
  UNTIL(entries("/proc/self/fd") < 32 && entries("/proc/self/task") < 64) usleep(1000);
}

static void overlap(void) {
  Communicator first = start(), second = start();
  Connection survivor = connect_to_self(&second);
  use(&first);
  TRY(finalize(&first));
  exchange(survivor, 300000);
  use(&second);
  disconnect(survivor);
  TRY(finalize(&second));
}

static atomic_int exchanges;

static void *exchange_forever(void *communicator) {
  for (Connection connection = connect_to_self(communicator);; exchanges++)
    exchange(connection, 1 << 20);
  return NULL;
}

static void exit_during_traffic(void) {
  static Communicator communicator;
  communicator = start();
  pthread_t thread;
  TRY(pthread_create(&thread, NULL, exchange_forever, &communicator));
  UNTIL(exchanges >= 3) usleep(100);
  exit(0);
}

/* `init` fails while the variable that BAD_SETTING names is set, and works once it is gone. */
static void failed_init(void) {
  Communicator communicator;
  int code = init(&communicator, -1), count = -1;
  CHECK(code == USAGE || code == SYSTEM || code == INTERNAL);
  CHECK(!communicator.context);
  TRY(finalize(&communicator));
  EXPECT(USAGE, net->devices(&count));
  CHECK(count == 0);
  TRY(unsetenv(getenv("BAD_SETTING")));
  communicator = start();
  TRY(net->devices(&count));
  CHECK(count > 0);
  TRY(finalize(&communicator));
}

/* The environment is read-only during `init`, and any use of it afterwards is a fault. That catches
 * direct users of `environ` as well as `getenv` and `setenv`. */
static void sealed_environment(void) {
  size_t bytes = sizeof *environ;
  for (char **entry = environ; *entry; entry++) bytes += sizeof *entry;
  char **sealed = memcpy(map(bytes), environ, bytes), **original = environ;
  TRY(mprotect(sealed, bytes, PROT_READ));
  environ = sealed;
  Communicator first = start();
  TRY(mprotect(sealed, bytes, PROT_NONE));
  use(&first);
  TRY(finalize(&first));
  Communicator second = start();
  use(&second);
  TRY(finalize(&second));
  CHECK(environ == sealed);
  environ = original;
}

const Case process_cases[] = {
    {"reload", reload},
    {"overlap", overlap},
    {"exit", exit_during_traffic},
    {"failed-init", failed_init},
    {"sealed-environment", sealed_environment},
    {NULL, NULL},
};
