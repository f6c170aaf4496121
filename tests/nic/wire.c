/* What cards share, within a process or between processes: files in the folder STAND_IN_FABRIC. */
#include "nic.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { DOORBELLS = 1024 };

/* Cards may share a doorbell. Its lowest bit says that some card sleeps, and the rest counts wakes. */
static struct {
  _Atomic uint32_t last_number;
  struct {
    OWN_LINE _Atomic uint32_t word;
  } doorbells[DOORBELLS];
} *fabric;

/* File 0 is the fabric's own, and the others are those of queue pairs. */
static void path_of(uint32_t number, char path[512]) {
  const char *folder = getenv("STAND_IN_FABRIC") ?: getenv("TMPDIR") ?: "/tmp";
  snprintf(path, 512, "%s/software-nic-%u", folder, number);
}

static void *map_file(uint32_t number, size_t len, int flags) {
  char path[512];
  path_of(number, path);
  int file = open(path, O_RDWR | O_CLOEXEC | flags, 0600);
  if (file < 0) return NULL;
  void *memory = ftruncate(file, len) ? MAP_FAILED : mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  return memory == MAP_FAILED ? NULL : memory;
}

static void join_fabric(void) { REQUIRE((fabric = map_file(0, sizeof *fabric, O_CREAT))); }

uint32_t unique_number(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, join_fabric);
  /* A queue pair's number has 24 bits, and 0 and 1 are the subnet's. */
  return fabric->last_number++ % 0xfffffe + 2;
}

Inbox *map_inbox(uint32_t pair, bool is_own) {
  return pair ? map_file(pair, sizeof(Inbox), is_own ? O_CREAT | O_TRUNC : 0) : NULL;
}

void unmap_inbox(Inbox *inbox) {
  if (inbox) munmap(inbox, sizeof *inbox);
}

void remove_inbox(uint32_t pair) {
  char path[512];
  path_of(pair, path);
  unlink(path);
}

static size_t footprint(uint32_t payload) { return sizeof(Packet) + (payload + 63) / 64 * 64; }

Packet *ring_reserve(Ring *ring, uint32_t payload) {
  uint64_t written = LOAD(ring->written), end = written + footprint(payload);
  if (end - ring->known_read > RING_BYTES) ring->known_read = LOAD(ring->read);
  return end - ring->known_read <= RING_BYTES ? (Packet *)(ring->bytes + written % RING_BYTES) : NULL;
}

void ring_commit(Ring *ring, Packet *packet) { STORE(ring->written, LOAD(ring->written) + footprint(packet->payload)); }

Packet *ring_peek(Ring *ring) {
  uint64_t read = LOAD(ring->read);
  return read == LOAD(ring->written) ? NULL : (Packet *)(ring->bytes + read % RING_BYTES);
}

void ring_consume(Ring *ring, Packet *packet) { STORE(ring->read, LOAD(ring->read) + footprint(packet->payload)); }

void wake(uint32_t card) {
  _Atomic uint32_t *word = &fabric->doorbells[card % DOORBELLS].word;
  atomic_thread_fence(memory_order_seq_cst);
  uint32_t seen = *word;
  if (seen & 1 && atomic_compare_exchange_strong(word, &seen, seen + 1))
    syscall(SYS_futex, word, FUTEX_WAKE, INT32_MAX, NULL);
}

uint32_t announce_sleep(uint32_t card) { return atomic_fetch_or(&fabric->doorbells[card % DOORBELLS].word, 1) | 1; }

void sleep_for(uint32_t card, uint32_t announcement, Nanoseconds time) {
  struct timespec limit = {.tv_nsec = time};
  syscall(SYS_futex, &fabric->doorbells[card % DOORBELLS].word, FUTEX_WAIT, announcement, &limit);
}
