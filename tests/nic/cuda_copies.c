/* The stand-in CUDA driver's contexts and asynchronous copies, with plain pages for GPU memory.
 * A copy is made only when its thread waits for its stream, and from its last word to its first. */
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OUT_OF_MEMORY = 2, MAX_QUEUED = 1024, WORD = 8 };

/* Tests find these with dlsym. The first three hold or fail calls while they are set. */
atomic_size_t stand_in_holds_contexts, stand_in_holds_copies, stand_in_is_full;
atomic_size_t stand_in_held, stand_in_contexts, stand_in_pinned_bytes, stand_in_copied_bytes;

/* The driver's CUDA_MEMCPY2D. */
typedef struct {
  struct {
    size_t x, y;
    int type;
    char *host, *device, *array;
    size_t pitch;
  } from, to;
  size_t width, rows;
} Rows;

typedef struct {
  char *to;
  /* With none, the bytes are those of `value`. */
  const char *from;
  size_t width, rows, pitch;
  uint64_t value;
} Copy;

static _Thread_local Copy *queue;
static _Thread_local size_t queued, pinned_len;
static _Thread_local const char *pinned;

static void hold_while(atomic_size_t *flag) {
  if (!*flag) return;
  for (stand_in_held++; *flag;) usleep(200);
  stand_in_held--;
}

static void make(const Copy *copy) {
  for (size_t row = copy->rows; row--;) {
    char *to = copy->to + row * copy->pitch;
    const char *from = copy->from ? copy->from + row * copy->pitch : (char *)&copy->value;
    size_t whole = copy->width / WORD * WORD;
    memcpy(to + whole, from + whole, copy->width - whole);
    for (size_t end = whole; end; end -= WORD) {
      memcpy(to + end - WORD, from + end - WORD, WORD);
      atomic_signal_fence(memory_order_seq_cst);
    }
  }
  stand_in_copied_bytes += copy->width * copy->rows;
}

int cuStreamSynchronize(void *) {
  if (queued) hold_while(&stand_in_holds_copies);
  for (size_t index = 0; index < queued; index++) make(&queue[index]);
  return queued = 0;
}

/* A real driver would make such a copy synchronously, or in the application's context. */
static int add(Copy copy, const char *host) {
  size_t len = (copy.rows - 1) * copy.pitch + copy.width;
  if (!queue || (host && (host < pinned || host + len > pinned + pinned_len))) {
    fputs("a copy needs pinned memory and a context of the thread's own\n", stderr);
    abort();
  }
  if (queued == MAX_QUEUED) cuStreamSynchronize(NULL);
  queue[queued++] = copy;
  return 0;
}

int cuMemcpyHtoDAsync_v2(char *to, const char *from, size_t len, void *) {
  return add((Copy){.to = to, .from = from, .width = len, .rows = 1}, from);
}

int cuMemcpyDtoHAsync_v2(char *to, const char *from, size_t len, void *) {
  return add((Copy){.to = to, .from = from, .width = len, .rows = 1}, to);
}

int cuMemcpy2DAsync_v2(const Rows *it, void *) {
  return add((Copy){it->to.device, it->from.host, it->width, it->rows, it->to.pitch, 0}, it->from.host);
}

int cuStreamWriteValue32_v2(void *, char *to, uint32_t value, unsigned) {
  return add((Copy){.to = to, .width = sizeof value, .rows = 1, .value = value}, NULL);
}

int cuStreamWriteValue64_v2(void *, char *to, uint64_t value, unsigned) {
  return add((Copy){.to = to, .width = sizeof value, .rows = 1, .value = value}, NULL);
}

int cuCtxCreate_v2(void **context, unsigned, int) {
  hold_while(&stand_in_holds_contexts);
  if (stand_in_is_full) return OUT_OF_MEMORY;
  stand_in_contexts++;
  return !(*context = queue = calloc(MAX_QUEUED, sizeof *queue));
}

int cuMemHostRegister_v2(const char *start, size_t len, unsigned) {
  pinned = start;
  stand_in_pinned_bytes += pinned_len = len;
  return 0;
}

int cuCtxSetLimit(int, size_t) { return 0; }
int cuThreadExchangeStreamCaptureMode(int *) { return 0; }
