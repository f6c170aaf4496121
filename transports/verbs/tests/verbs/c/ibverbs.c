/* A stand-in for libibverbs, for what Soft-RoCE cannot show: GPU memory, InfiniBand, described
 * hardware, and instruction counts. It joins the queue pairs of one process, and aborts on anything
 * that a NIC would reject.
 *
 *   STAND_IN_SYSFS    a directory laid out like /sys/class/infiniband
 *   STAND_IN_JOURNAL  a file that gets a line for each registration, connection and read
 *   STAND_IN_GPU      any of the words "peermem" and "dmabuf": how GPU memory can be registered
 *   STAND_IN_INLINE   the most inline bytes (256)
 *
 * Like a NIC behind PCIe, it holds writes to GPU memory back until something reads that memory. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dirent.h>
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr
#define REQUIRE(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "stand-in: expected %s\n", #condition), abort()))
#define JOURNAL(...) \
  do { \
    FILE *journal = getenv("STAND_IN_JOURNAL") ? fopen(getenv("STAND_IN_JOURNAL"), "a") : NULL; \
    if (journal) fprintf(journal, __VA_ARGS__), fclose(journal); \
  } while (0)

enum { MAX_OBJECTS = 1 << 16, MAX_INLINE = 256, PAGE = 4096 };

typedef struct Held {
  struct Held *next;
  uint64_t address;
  size_t len;
  char bytes[];
} Held;

typedef struct {
  struct ibv_mr mr;
  unsigned access;
  bool on_gpu;
  Held *held;
} Region;

typedef struct {
  struct ibv_cq cq;
  unsigned taken, added;
  struct ibv_wc entries[];
} Completions;

typedef struct {
  struct ibv_send_wr request;
  struct ibv_sge source;
  char bytes[MAX_INLINE];
} Send;

typedef struct {
  uint64_t id;
  struct ibv_sge room;
} Receive;

typedef struct {
  struct ibv_qp qp;
  struct ibv_qp_cap cap;
  struct ibv_qp_attr attributes;
  union ibv_gid gid;
  Send *sends;
  Receive *receives;
  /* A send holds its place in the queue until a completion at or after it is made. */
  unsigned retired, executed, posted, receives_used, receives_posted;
} Pair;

static Region *regions[MAX_OBJECTS];
static Pair *pairs[MAX_OBJECTS];
static unsigned last_key, last_pair;

/* The data path stays out of the C library, whose instructions are counted as the plugin's. */
static bool locked;
static void lock(void) {
  while (__atomic_test_and_set(&locked, __ATOMIC_ACQUIRE)) sched_yield();
}
static int unlock(void) { return __atomic_clear(&locked, __ATOMIC_RELEASE), 0; }
static void copy(void *to, const void *from, size_t len) {
  if (len > MAX_INLINE) memcpy(to, from, len);
  else while (len--) ((volatile char *)to)[len] = ((const char *)from)[len];
}

static void *cuda(const char *name) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return driver ? dlsym(driver, name) : NULL;
}

/* The context that owns `address`, or null if it is not GPU memory. */
static void *gpu_context(uint64_t address) {
  int (*attribute)(void *, int, uint64_t) = cuda("cuPointerGetAttribute");
  void *context = NULL;
  unsigned type = 0;
  if (attribute && !attribute(&type, 2, address) && type == 2) attribute(&context, 1, address);
  return context;
}

static void gpu_copy(uint64_t to, uint64_t from, size_t len) {
  int (*push)(void *) = cuda("cuCtxPushCurrent_v2"), (*pop)(void **) = cuda("cuCtxPopCurrent_v2");
  int (*move)(uint64_t, uint64_t, size_t) = cuda("cuMemcpy");
  void *context = gpu_context(to) ?: gpu_context(from);
  REQUIRE(!push(context) && !move(to, from, len) && !pop(&context));
}

static bool read_port(struct ibv_context *context, int port, const char *name, char text[64]) {
  char path[512];
  snprintf(path, sizeof path, "%s/ports/%d/%s", context->device->ibdev_path, port, name);
  FILE *file = fopen(path, "r");
  bool found = file && fscanf(file, "%63s", text) == 1;
  if (file) fclose(file);
  return found;
}

static Region *region_of(Pair *pair, uint32_t key, uint64_t address, size_t len, unsigned access) {
  Region *region = key < MAX_OBJECTS ? regions[key] : NULL;
  REQUIRE(region && region->mr.pd == pair->qp.pd && (region->access & access) == access);
  REQUIRE(address >= (uintptr_t)region->mr.addr);
  REQUIRE(address + len <= (uintptr_t)region->mr.addr + region->mr.length);
  return region;
}

static void release_held(Region *region) {
  for (Held *held; (held = region->held); free(held)) {
    gpu_copy(held->address, (uintptr_t)held->bytes, held->len);
    region->held = held->next;
  }
}

static void fetch(Pair *pair, Send *send, void *to) {
  struct ibv_sge from = send->source;
  if (send->request.send_flags & IBV_SEND_INLINE) copy(to, send->bytes, from.length);
  else if (!region_of(pair, from.lkey, from.addr, from.length, 0)->on_gpu)
    copy(to, (void *)from.addr, from.length);
  else gpu_copy((uintptr_t)to, from.addr, from.length);
}

static void complete(struct ibv_cq *cq, const struct ibv_wc *completion) {
  Completions *queue = (Completions *)cq;
  REQUIRE(queue->added - queue->taken < (unsigned)cq->cqe);
  copy(&queue->entries[queue->added++ % cq->cqe], completion, sizeof *completion);
}

static void access_remote(Pair *pair, Pair *peer, Send *send) {
  bool reads = send->request.opcode == IBV_WR_RDMA_READ;
  unsigned access = reads ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
  uint64_t address = send->request.wr.rdma.remote_addr;
  size_t len = send->source.length;
  Region *region = region_of(peer, send->request.wr.rdma.rkey, address, len, access);
  REQUIRE(peer->attributes.qp_access_flags & access);
  if (reads) {
    region_of(pair, send->source.lkey, send->source.addr, len, IBV_ACCESS_LOCAL_WRITE);
    JOURNAL("read address=%#" PRIx64 " loopback=%d\n", address, pair == peer);
    release_held(region);
  } else if (region->on_gpu) {
    Held *held = calloc(1, sizeof *held + len), **last = &region->held;
    while (*last) last = &(*last)->next;
    *last = held, held->address = address, held->len = len;
    fetch(pair, send, held->bytes);
  } else {
    fetch(pair, send, (void *)address);
  }
}

/* Does the sends of `pair` that can be done. Those with nowhere to go wait for ever. */
static void advance(Pair *pair) {
  Pair *peer = pairs[pair->attributes.dest_qp_num];
  if (!peer || peer->qp.state < IBV_QPS_RTR || peer->attributes.dest_qp_num != pair->qp.qp_num) return;
  for (int half = 0; half < 2; half++)
    REQUIRE(((uint64_t *)&pair->attributes.ah_attr.grh.dgid)[half] == ((uint64_t *)&peer->gid)[half]);
  REQUIRE(pair->attributes.sq_psn == peer->attributes.rq_psn);
  while (pair->executed != pair->posted) {
    Send *send = &pair->sends[pair->executed % pair->cap.max_send_wr];
    enum ibv_wr_opcode opcode = send->request.opcode;
    bool is_send = opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
    bool needs_receive = is_send || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    if (needs_receive && peer->receives_used == peer->receives_posted) {
      /* A note that waited would hold up the heartbeats behind it. */
      REQUIRE(opcode != IBV_WR_SEND);
      return;
    }
    if (!is_send) access_remote(pair, peer, send);
    if (needs_receive) {
      Receive *receive = &peer->receives[peer->receives_used++ % peer->cap.max_recv_wr];
      if (is_send) {
        REQUIRE(send->source.length <= receive->room.length);
        region_of(peer, receive->room.lkey, receive->room.addr, receive->room.length, IBV_ACCESS_LOCAL_WRITE);
        fetch(pair, send, (void *)receive->room.addr);
      }
      complete(peer->qp.recv_cq, &(struct ibv_wc){
        .wr_id = receive->id, .opcode = is_send ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM,
        .byte_len = send->source.length, .imm_data = send->request.imm_data});
    }
    pair->executed++;
    if (send->request.send_flags & IBV_SEND_SIGNALED) {
      pair->retired = pair->executed;
      complete(pair->qp.send_cq, &(struct ibv_wc){.wr_id = send->request.wr_id});
    }
  }
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **) {
  Pair *pair = (Pair *)qp;
  for (lock(); request; request = request->next) {
    REQUIRE(qp->state == IBV_QPS_RTS && request->num_sge == 1);
    REQUIRE(pair->posted - pair->retired < pair->cap.max_send_wr);
    Send *send = &pair->sends[pair->posted++ % pair->cap.max_send_wr];
    copy(&send->request, request, sizeof *request);
    send->source = *request->sg_list;
    if (request->send_flags & IBV_SEND_INLINE) {
      REQUIRE(send->source.length <= pair->cap.max_inline_data);
      copy(send->bytes, (void *)send->source.addr, send->source.length);
    }
  }
  advance(pair);
  return unlock();
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **) {
  Pair *pair = (Pair *)qp;
  for (lock(); request; request = request->next) {
    REQUIRE(pair->receives_posted - pair->receives_used < pair->cap.max_recv_wr);
    unsigned place = pair->receives_posted++ % pair->cap.max_recv_wr;
    pair->receives[place] = (Receive){request->wr_id, *request->sg_list};
  }
  if (pairs[pair->attributes.dest_qp_num]) advance(pairs[pair->attributes.dest_qp_num]);
  return unlock();
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *completions) {
  Completions *queue = (Completions *)cq;
  int count = 0;
  for (lock(); count < room && queue->taken != queue->added; count++)
    copy(&completions[count], &queue->entries[queue->taken++ % cq->cqe], sizeof *completions);
  return unlock(), count;
}

static int count_entries(const char *path, struct dirent ***entries) {
  return scandir(path, entries, NULL, alphasort) - 2;
}

struct ibv_device **ibv_get_device_list(int *count) {
  struct dirent **entries;
  *count = count_entries(getenv("STAND_IN_SYSFS"), &entries);
  struct ibv_device **list = calloc(*count + 1, sizeof *list);
  for (int index = 0; index < *count; index++) {
    struct ibv_device *device = list[index] = calloc(1, sizeof *device);
    snprintf(device->name, sizeof device->name, "%.60s", entries[index + 2]->d_name);
    snprintf(device->ibdev_path, sizeof device->ibdev_path, "%.180s/%.60s", getenv("STAND_IN_SYSFS"),
             entries[index + 2]->d_name);
  }
  return list;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
  struct ibv_context *context = calloc(1, sizeof *context);
  context->device = device;
  context->async_fd = eventfd(0, EFD_CLOEXEC);
  context->ops = (struct ibv_context_ops){.post_send = post_send, .post_recv = post_recv, .poll_cq = poll_cq};
  return context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attributes) {
  char text[64];
  while (read_port(context, attributes->phys_port_cnt + 1, "state", text)) attributes->phys_port_cnt++;
  if (read_port(context, 1, "../../sys_image_guid", text))
    attributes->sys_image_guid = htobe64(strtoull(text, NULL, 16));
  return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *old) {
  struct ibv_port_attr *attributes = (struct ibv_port_attr *)old;
  char state[64], layer[64];
  REQUIRE(read_port(context, port, "state", state) && read_port(context, port, "link_layer", layer));
  attributes->state = atoi(state);
  attributes->active_mtu = IBV_MTU_4096;
  attributes->link_layer = *layer == 'E' ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND;
  attributes->lid = *layer == 'E' ? 0 : 40 + port;
  return 0;
}

static struct ibv_mr *add_region(struct ibv_pd *pd, uint64_t address, size_t len, unsigned access) {
  Region *region = calloc(1, sizeof *region);
  region->access = access, region->on_gpu = gpu_context(address);
  lock();
  REQUIRE(++last_key < MAX_OBJECTS);
  region->mr = (struct ibv_mr){pd->context, pd, (void *)address, len, 0, last_key, last_key};
  regions[last_key] = region;
  return unlock(), &region->mr;
}

static bool has(const char *mode) { return strstr(getenv("STAND_IN_GPU") ?: "", mode); }

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t len, uint64_t iova, unsigned access) {
  REQUIRE(iova == (uintptr_t)address);
  if (gpu_context(iova) && !has("peermem")) return errno = EFAULT, NULL;
  JOURNAL("pointer address=%#" PRIx64 " length=%zu access=%#x\n", iova, len, access);
  return add_region(pd, iova, len, access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t len, int access) {
  REQUIRE(!(access & IBV_ACCESS_OPTIONAL_RANGE));
  return ibv_reg_mr_iova2(pd, address, len, (uintptr_t)address, access);
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t len, uint64_t iova, int fd, int access) {
  struct stat file;
  if (!has("dmabuf")) return errno = EOPNOTSUPP, NULL;
  REQUIRE(!fstat(fd, &file) && offset % PAGE == iova % PAGE && gpu_context(iova));
  JOURNAL("dmabuf inode=%ju offset=%" PRIu64 " address=%#" PRIx64 " length=%zu access=%#x\n",
          (uintmax_t)file.st_ino, offset, iova, len, access);
  return add_region(pd, iova, len, access);
}

int ibv_dereg_mr(struct ibv_mr *mr) {
  lock();
  release_held((Region *)mr);
  regions[mr->lkey] = NULL;
  JOURNAL("deregister address=%p\n", mr->addr);
  free(mr);
  return unlock();
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *, struct ibv_comp_channel *, int) {
  Completions *queue = calloc(1, sizeof *queue + size * sizeof *queue->entries);
  queue->cq.context = context, queue->cq.cqe = size;
  return &queue->cq;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted) {
  if (wanted->cap.max_inline_data > (unsigned)atoi(getenv("STAND_IN_INLINE") ?: "256"))
    return errno = EINVAL, NULL;
  Pair *pair = calloc(1, sizeof *pair);
  pair->cap = wanted->cap;
  pair->sends = calloc(pair->cap.max_send_wr, sizeof *pair->sends);
  pair->receives = calloc(pair->cap.max_recv_wr, sizeof *pair->receives);
  lock();
  REQUIRE(++last_pair < MAX_OBJECTS && wanted->qp_type == IBV_QPT_RC);
  pair->qp = (struct ibv_qp){.context = pd->context, .pd = pd, .qp_num = last_pair,
                             .send_cq = wanted->send_cq, .recv_cq = wanted->recv_cq};
  pairs[last_pair] = pair;
  return unlock(), &pair->qp;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *given, int) {
  Pair *pair = (Pair *)qp;
  struct ibv_ah_attr *route = &given->ah_attr;
  char name[32], gid[64];
  lock();
  REQUIRE(given->qp_state == qp->state + 1);
  struct ibv_qp_attr before = pair->attributes;
  pair->attributes = *given;
  if ((qp->state = given->qp_state) != IBV_QPS_INIT)
    pair->attributes.qp_access_flags = before.qp_access_flags, pair->attributes.pkey_index = before.pkey_index;
  if (qp->state == IBV_QPS_RTR) {
    snprintf(name, sizeof name, "gids/%d", route->grh.sgid_index);
    REQUIRE(read_port(qp->context, route->port_num, name, gid) && inet_pton(AF_INET6, gid, &pair->gid));
  }
  if (qp->state == IBV_QPS_RTS)
    JOURNAL("connect %s gid_index=%d global=%d lid=%d sl=%d tc=%d pkey=%d timeout=%d retries=%d\n",
            qp->context->device->name, route->grh.sgid_index, route->is_global, route->dlid, route->sl,
            route->grh.traffic_class, before.pkey_index, given->timeout, given->retry_cnt);
  return unlock();
}

int ibv_destroy_qp(struct ibv_qp *qp) {
  Pair *pair = (Pair *)qp;
  lock();
  if (qp->state == IBV_QPS_INIT) JOURNAL("unused pair\n");
  pairs[qp->qp_num] = NULL;
  free(pair->sends), free(pair->receives), free(pair);
  return unlock();
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
  struct ibv_pd *pd = calloc(1, sizeof *pd);
  return pd->context = context, pd;
}

int ibv_fork_init(void) { return 0; }
void ibv_free_device_list(struct ibv_device **list) { free(list); }
int ibv_close_device(struct ibv_context *context) { return close(context->async_fd), free(context), 0; }
int ibv_dealloc_pd(struct ibv_pd *pd) { return free(pd), 0; }
int ibv_destroy_cq(struct ibv_cq *cq) { return free(cq), 0; }
int ibv_get_async_event(struct ibv_context *, struct ibv_async_event *) { return errno = EAGAIN, -1; }
void ibv_ack_async_event(struct ibv_async_event *) {}
const char *ibv_wc_status_str(enum ibv_wc_status) { return "a status"; }
