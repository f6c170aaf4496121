// What the stand-ins share: STAND_IN lists their traits, and STAND_IN_LOG gets what they see.
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static inline int is(const char *trait) {
  const char *traits = getenv("STAND_IN");
  return traits && strstr(traits, trait);
}

#define RECORD(...)                                 \
  do {                                              \
    FILE *log = fopen(getenv("STAND_IN_LOG"), "a"); \
    fprintf(log, __VA_ARGS__);                      \
    fclose(log);                                    \
  } while (0)
