// What the stand-ins share: STAND_IN lists their traits, and STAND_IN_LOG gets what they see.
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static inline int is(const char *trait) {
  const char *traits = getenv("STAND_IN");
  size_t len = strlen(trait);
  for (const char *at = traits; at && (at = strstr(at, trait)); at += len)
    if ((at == traits || at[-1] == ' ') && (!at[len] || at[len] == ' ')) return 1;
  return 0;
}

#define RECORD(...)                                 \
  do {                                              \
    FILE *log = fopen(getenv("STAND_IN_LOG"), "a"); \
    fprintf(log, __VA_ARGS__);                      \
    fclose(log);                                    \
  } while (0)
