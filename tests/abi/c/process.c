/* Cases about living in someone else's process: loading, leaving and the environment. */
#include <dirent.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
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

typedef struct {
  const char *name;
  union {
    int (*v1)(uint8_t, uint8_t, uint8_t, const char *);
    int (*v2)(uint8_t, uint8_t, uint8_t, const char *, void *logger);
  } init;
  int (*finalize)(void);
  const char *(*getEnv)(const char *);
} EnvPlugin;

/* Starts as NCCL does, and prints what it would then believe. ENV_PLUGIN is the version of the env
 * plugin to load, if any. READ_EARLY is a variable to read before `init`, and SET_LATE a
 * NAME=VALUE to set after it. */
static void settings(void) {
  const EnvPlugin *plugin = NULL;
  if (getenv("ENV_PLUGIN")) {
    bool is_v1 = strcmp(getenv("ENV_PLUGIN"), "v1") == 0;
    CHECK((plugin = find(is_v1 ? "ncclEnvPlugin_v1" : "ncclEnvPlugin_v2")));
    CHECK(strcmp(plugin->name, "weft") == 0 && !plugin->getEnv(NULL));
    TRY(is_v1 ? plugin->init.v1(2, 28, 9, "") : plugin->init.v2(2, 30, 7, "", NULL));
    CHECK(plugin->getEnv("ENV_PLUGIN") == getenv("ENV_PLUGIN") && !plugin->getEnv("ABSENT"));
    if (getenv("READ_EARLY")) CHECK(!plugin->getEnv(getenv("READ_EARLY")));
  }
  const char *protocols = getenv("NCCL_PROTO"), *buffer = getenv("NCCL_BUFFSIZE");
  Communicator communicator = start();
  CHECK(getenv("NCCL_PROTO") == protocols && getenv("NCCL_BUFFSIZE") == buffer);
  if (getenv("SET_LATE")) TRY(putenv(getenv("SET_LATE")));

  Properties properties;
  TRY(net->getProperties(0, &properties));
  printf("speed %d\n", properties.speed);
  char line[512] = "sees:";
  if (properties.ptrSupport != HOST) strcat(line, " GPUDirect");
  if (find("ncclTunerPlugin_v5")) strcat(line, " tuner");
  const char *names[] = {"NCCL_PROTO", "NCCL_BUFFSIZE", "NCCL_P2P_NET_CHUNKSIZE",
                         "NCCL_NVLS_CHUNKSIZE", "NCCL_NVLSTREE_MAX_CHUNKSIZE", NULL};
  for (const char **name = names; *name; name++) {
    const char *value = plugin ? plugin->getEnv(*name) : getenv(*name);
    if (value) sprintf(strchr(line, 0), " %s=%.32s", *name, value);
  }
  puts(line);
  TRY(finalize(&communicator));
  if (plugin) TRY(plugin->finalize());
}

const Case process_cases[] = {
    {"reload", reload},
    {"overlap", overlap},
    {"exit", exit_during_traffic},
    {"failed-init", failed_init},
    {"sealed-environment", sealed_environment},
    {"settings", settings},
    {NULL, NULL},
};
