// glibc's memcpy may store the last vector of a copy before the one below it. Where the copy ends
// within a word, that shows half a word for nanoseconds. This one does so for long enough to be seen.
#include <string.h>
#include <unistd.h>

enum { VECTOR = 32, WORD = 8 };

void *memcpy(void *to, const void *from, size_t len) {
  if (len > 8 * VECTOR && ((size_t)to + len) % WORD) {
    memmove((char *)to + len - VECTOR, (const char *)from + len - VECTOR, VECTOR);
    usleep(300);
  }
  return memmove(to, from, len);
}
