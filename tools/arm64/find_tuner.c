/* Prints the name in a library's tuner table, which a few lines of assembly export. */
#include <dlfcn.h>
#include <stdio.h>

int main(int count, char **arguments) {
  void *library = count == 2 ? dlopen(arguments[1], RTLD_NOW) : NULL;
  if (!library) {
    fprintf(stderr, "%s\n", count == 2 ? dlerror() : "usage: find_tuner LIBRARY");
    return 1;
  }
  const char **table = dlsym(library, "ncclTunerPlugin_v5");
  puts(table ? *table : "none");
  return 0;
}
