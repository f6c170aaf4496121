/* Registered memory, and the card's reads and writes of it. */
#include "nic.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#undef ibv_reg_mr

bool gpu_has(const char *word) { return strstr(getenv("STAND_IN_GPU") ?: "", word); }

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
  struct ibv_pd *pd = calloc(1, sizeof *pd);
  return pd->context = context, pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd) { return free(pd), 0; }

/* A key holds its place in the table and a serial number, so that one of another card, a stale one,
 * or a local key in place of a remote one never fits. */
static struct ibv_mr *add_region(struct ibv_pd *pd, uint64_t address, size_t len, unsigned access, bool on_gpu) {
  Card *card = (Card *)pd->context;
  if (card->is_removed) return errno = EIO, NULL;
  if (!len || (access & IBV_ACCESS_REMOTE_WRITE && !(access & IBV_ACCESS_LOCAL_WRITE))) return errno = EINVAL, NULL;
  Region *region = calloc(1, sizeof *region);
  uint32_t place = 0;
  lock_card(card);
  while (card->regions[place]) REQUIRE(++place < MAX_REGIONS);
  uint32_t key = unique_number() << 16 | place << 1;
  *region = (Region){{pd->context, pd, (void *)address, len, place, key, key | 1}, access, on_gpu};
  card->regions[place] = region;
  return unlock_card(card), &region->mr;
}

static bool cpu_can_read(uint64_t address) {
  int ends[2];
  REQUIRE(!pipe2(ends, O_CLOEXEC));
  bool can = write(ends[1], (void *)address, 1) == 1;
  return close(ends[0]), close(ends[1]), can;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t len, uint64_t iova, unsigned access) {
  REQUIRE(iova == (uintptr_t)address);
  bool on_gpu = access & IBV_ACCESS_REMOTE_READ && gpu_has("mapped");
  if (len && !cpu_can_read(iova)) {
    if (!gpu_has("peermem") || !is_gpu_memory(iova)) return errno = EFAULT, NULL;
    start_gpu(), on_gpu = true;
  }
  journal("pointer address=%#" PRIx64 " length=%zu access=%#x\n", iova, len, access);
  return add_region(pd, iova, len, access, on_gpu);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t len, int access) {
  REQUIRE(!(access & IBV_ACCESS_OPTIONAL_RANGE));
  return ibv_reg_mr_iova2(pd, address, len, (uintptr_t)address, access);
}

/* The card reaches the memory by its address, so that must be where the GPU has it. */
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t len, uint64_t iova, int fd, int access) {
  const size_t page = sysconf(_SC_PAGESIZE);
  struct stat file;
  if (!gpu_has("dmabuf")) return errno = EOPNOTSUPP, NULL;
  if (fd == -1) return errno = EBADF, NULL;
  REQUIRE(!fstat(fd, &file) && offset % page == iova % page && is_gpu_memory(iova));
  REQUIRE((off_t)(offset + len) <= lseek(fd, 0, SEEK_END));
  start_gpu();
  journal("dmabuf inode=%ju offset=%" PRIu64 " address=%#" PRIx64 " length=%zu access=%#x\n",
          (uintmax_t)file.st_ino, offset, iova, len, access);
  return add_region(pd, iova, len, access, true);
}

int ibv_dereg_mr(struct ibv_mr *mr) {
  Card *card = (Card *)mr->context;
  lock_card(card);
  for (Held *held = card->held; held; held = held->next)
    if (held->address - (uintptr_t)mr->addr < mr->length) {
      release_held(card);
      break;
    }
  card->regions[mr->handle] = NULL;
  unlock_card(card);
  journal("deregister address=%p\n", mr->addr);
  return free(mr), 0;
}

static Region *checked(Pair *pair, uint32_t key, uint64_t address, size_t len, unsigned access) {
  Region *region = card_of(pair)->regions[key >> 1 & (MAX_REGIONS - 1)];
  REQUIRE(region && region->mr.pd == pair->qp.pd);
  REQUIRE((region->access & access) == access);
  REQUIRE(address >= (uintptr_t)region->mr.addr && address + len <= (uintptr_t)region->mr.addr + region->mr.length);
  return region;
}

Region *local_region(Pair *pair, struct ibv_sge range, unsigned access) {
  Region *region = checked(pair, range.lkey, range.addr, range.length, access);
  REQUIRE(range.lkey == region->mr.lkey);
  return region;
}

Region *remote_region(Pair *pair, const Packet *packet, unsigned access) {
  Region *region = checked(pair, packet->key, packet->address, packet->total, access);
  REQUIRE(packet->key == region->mr.rkey && pair->attributes.qp_access_flags & access);
  return region;
}

/* Rising addresses and whole words, which NCCL's LL and LL128 protocols rely on and `memcpy` does
 * not promise. */
static void write_in_order(char *to, const char *from, size_t len) {
  typedef char __attribute__((vector_size(16), aligned(1), may_alias)) Wide;
  typedef uint64_t __attribute__((aligned(1), may_alias)) Word;
  for (size_t step; len; to += step, from += step, len -= step) {
    if ((uintptr_t)to % 16 == 0 && len >= 64) {
      for (step = 0; step + 64 <= len; step += 64)
        for (int part = 0; part < 4; part++) ((volatile Wide *)(to + step))[part] = ((Wide *)(from + step))[part];
    } else if ((uintptr_t)to % 8 == 0 && len >= 8) {
      *(volatile Word *)to = *(Word *)from, step = 8;
    } else {
      *(volatile char *)to = *from, step = 1;
    }
  }
}

void release_held(Card *card) {
  for (Held *held; (held = card->held); free(held)) {
    if (is_gpu_memory(held->address)) copy_to_gpu(held->address, held->bytes, held->len);
    else write_in_order((char *)held->address, held->bytes, held->len);
    card->held = held->next;
  }
  card->held_end = &card->held;
}

void read_memory(Region *region, uint64_t address, void *to, size_t len) {
  if (region->on_gpu && is_gpu_memory(address)) copy_from_gpu(to, address, len);
  else memcpy(to, (void *)address, len);
}

void write_memory(Pair *pair, Region *region, uint64_t start, const Packet *packet) {
  Card *card = card_of(pair);
  if (!region->on_gpu) return write_in_order((char *)start + packet->offset, (char *)(packet + 1), packet->payload);
  if (packet->offset == 0) {
    REQUIRE(!pair->arriving && (pair->arriving = malloc(sizeof(Held) + packet->total)));
    *pair->arriving = (Held){NULL, start, packet->total};
  }
  memcpy(pair->arriving->bytes + packet->offset, packet + 1, packet->payload);
  if (packet->offset + packet->payload < packet->total) return;
  *card->held_end = pair->arriving, card->held_end = &pair->arriving->next, pair->arriving = NULL;
  if (gpu_has("ordered")) release_held(card);
}
