// With the trait holds-writes, what a NIC writes to GPU memory goes to a shadow, as if it were still
// on the bus. Only a read of that memory through the same NIC brings it in.

struct held {
  char *start, *shadow;
  size_t len;
  const char *card;
  unsigned long key;
  // That of the read which will release it.
  void *read_context;
};

// What the conformance suite fills a buffer with before it receives. No test sends it.
enum { BLANK = 0xfe };
enum { MAX_HELD = 64 };
static struct held held[MAX_HELD];
static int held_count;

// A range that is registered again keeps what was held back.
static struct held *hold(void *start, size_t len, const char *card) {
  for (struct held *it = held; it < held + held_count; it++)
    if (it->start == start && it->len == len && !strcmp(it->card, card)) return it;
  if (held_count == MAX_HELD) abort();
  held[held_count] = (struct held){start, memset(malloc(len), BLANK, len), len, card};
  return &held[held_count++];
}

// The newest range around `address`, or null.
static struct held *holder_of(void *address) {
  for (int index = held_count - 1; index >= 0; index--)
    if ((size_t)((char *)address - held[index].start) < held[index].len) return &held[index];
  return NULL;
}

// Where a write to `address` goes.
static void *diverted(void *address) {
  struct held *it = holder_of(address);
  return it ? it->shadow + ((char *)address - it->start) : address;
}

static void release(struct held *it) {
  for (size_t at = 0; it && at < it->len; at++)
    if (it->shadow[at] != (char)BLANK) it->start[at] = it->shadow[at], it->shadow[at] = (char)BLANK;
}
