// The system's `net` provider, dressed as another. Its traits:
//   old          version 1.11            efa, cxi     its name; cxi binds regions to endpoints
//   hmem         FI_HMEM                 dmabuf       version 1.22, with FI_MR_DMABUF
//   p2p          FI_OPT_FI_HMEM_P2P      no-pointers  GPU memory registers only as a dma-buf
//   needs-cuda   it must call CUDA       write-lines  EFA's in-order 128-byte writes
//   reorders     completions come in reverse
//   loses        the third tagged send completes, and never leaves
//   busy         every other fi_cancel has no room
//   no-rdma-write  EFA emulates writes, as its model 0xefa0 always does
//   no-rdma-read   and reads           reads-fail   fi_read gives an error
//   no-acks        a write never completes at its sender
//   holds-writes   see held.h
//   old-kernel     EFA aborts at a fork, unless ibv_fork_init came first; too-late: that call fails
// As `cxi` it has the faults of libfabric 2.4's: it reads a dma-buf's description as an iovec, drops
// a write's completion data, and copies a short write to a small key. `efa` has 4 bytes of that data.
//
// Without STAND_IN_CARDS, its domains are the host's interfaces. With it, they are these cards, one a
// line, and all of them carry their traffic over loopback. `#` starts a comment line.
//   # provider  domain         PCI address   Gbit/s  link address      PCI device id (optional)
//   efa         rdmap16s27-rdm 0000:10:1b.0  100     EFA-fe80::4:1     0xefa0
// The PCI path that Weft reports is where /sys/bus/pci/devices/ADDRESS leads.
#include "stand_in.h"

#include <dlfcn.h>
#include <pthread.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>
#include <sys/stat.h>

#include "held.h"

// From later headers.
#define MR_DMABUF (1ULL << 40)
enum { CUDA_API_PERMITTED = 10 };
enum { EFA_EMULATED_READ = -(0xefa << 16) + 1, EFA_EMULATED_WRITE, EFA_WRITE_IN_ORDER = -(0xefa << 16) + 6 };
struct mr_dmabuf {
  int fd;
  uint64_t offset;
  size_t len;
  void *base_addr;
};

#define REAL(name) ((__typeof__(&name))dlsym(dlopen("libfabric.so.1", RTLD_NOW), #name))
// Points `table` at a copy, which the caller then changes, and keeps the original in `real`.
#define REPLACE(table, real, copy) (real = *table, copy = real, table = &copy)

static struct fi_ops_fabric real_fabric, our_fabric;
static struct fi_ops_domain real_domain, our_domain;
static struct fi_ops_mr real_mr, our_mr;
static struct fi_ops real_region, our_region;
static struct fi_ops_ep real_ep, our_ep;
static struct fi_ops_cq real_cq, our_cq;
static struct fi_ops_tagged real_tagged, our_tagged;
static struct fi_ops_rma real_rma, our_rma;
static void *lost;
// Of the domain that was opened last.
static int is_efa, is_cxi, is_first_efa;

enum { FORK_DISABLED, FORK_ENABLED, FORK_UNNEEDED };
static int is_fork_enabled;
int ibv_is_fork_initialized(void) { return is("old-kernel") ? is_fork_enabled : FORK_UNNEEDED; }
int ibv_fork_init(void) { return is("too-late") ? EINVAL : (is_fork_enabled = FORK_ENABLED, 0); }

uint32_t fi_version(void) { return FI_VERSION(1, is("old") ? 11 : is("dmabuf") ? 22 : 17); }
const char *fi_strerror(int code) { return strerror(code); }
void fi_freeinfo(struct fi_info *info) { REAL(fi_freeinfo)(info); }
int fi_open(uint32_t version, const char *name, void *attr, size_t len, uint64_t flags,
            struct fid **fid, void *context) {
  return REAL(fi_open)(version, name, attr, len, flags, fid, context);
}
struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL(fi_dupinfo)(info); }

static void rename_to(char **slot, const char *name) {
  free(*slot);
  *slot = strdup(name);
}

#include "cards.h"

static struct fi_info *undressed(const struct fi_info *info) {
  struct fi_info *plain = fi_dupinfo(info);
  rename_to(&plain->fabric_attr->prov_name, "net");
  if (plain->nic && plain->nic->fid.ops == &card_ops) rename_to(&plain->domain_attr->name, "lo"), plain->nic = NULL;
  plain->caps &= ~FI_HMEM;
  plain->rx_attr->caps &= ~FI_HMEM;
  plain->domain_attr->mr_mode &= ~(FI_MR_ENDPOINT | FI_MR_LOCAL | FI_MR_PROV_KEY);
  return plain;
}

static int is_of(const struct fi_info *info, const char *provider) {
  return !strcmp(info->fabric_attr->prov_name, provider);
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **list) {
  static int calls;
  if (!calls++ && ibv_is_fork_initialized() == FORK_DISABLED) pthread_atfork(abort, NULL, NULL);
  if (version > fi_version()) return -FI_ENOSYS;
  if (hints->caps & FI_HMEM && !is("hmem")) return -FI_ENODATA;
  int status = REAL(fi_getinfo)(FI_VERSION(1, 17), node, service, flags, undressed(hints), list);
  if (status) return status;
  if (getenv("STAND_IN_CARDS")) {
    struct fi_info *all = *list, *loopback = all;
    while (!is_of(loopback, "net") || strcmp(loopback->domain_attr->name, "lo") || loopback->addr_format != FI_SOCKADDR_IN)
      loopback = loopback->next;
    *list = offers_of_cards(getenv("STAND_IN_CARDS"), loopback);
    fi_freeinfo(all);
  }
  for (struct fi_info *info = *list; info; info = info->next) {
    if (is_of(info, "net")) rename_to(&info->fabric_attr->prov_name, is("efa") ? "efa" : is("cxi") ? "cxi" : "net");
    info->rx_attr->caps |= hints->caps & FI_HMEM;
    if (is_of(info, "efa")) info->domain_attr->cq_data_size = 4;
    if (!is_of(info, "cxi")) continue;
    info->domain_attr->mr_mode |= FI_MR_ENDPOINT | FI_MR_LOCAL | (hints->domain_attr->mr_mode & FI_MR_PROV_KEY);
    info->domain_attr->mr_key_size = 4;
  }
  return *list ? 0 : -FI_ENODATA;
}

static int bind_region(struct fid *region, struct fid *endpoint, uint64_t flags) {
  if (endpoint->fclass == FI_CLASS_EP) RECORD("bound\n");
  return 0;
}

static int control_region(struct fid *region, int command, void *argument) {
  if (command == FI_ENABLE) RECORD("enabled\n");
  return 0;
}

static int regattr(struct fid *domain, const struct fi_mr_attr *asked, uint64_t flags,
                   struct fid_mr **region) {
  struct fi_mr_attr plain = *asked;
  struct iovec range = *asked->mr_iov;
  const char *access = asked->access & FI_REMOTE_WRITE ? "remote-write" : "local";
  if (flags & MR_DMABUF && is_cxi) {
    RECORD("empty registration\n");
    range.iov_len = 0;
  } else if (flags & MR_DMABUF) {
    const struct mr_dmabuf *dmabuf = (const void *)asked->mr_iov;
    struct stat file;
    if (!is("dmabuf") || asked->iface != FI_HMEM_CUDA || fstat(dmabuf->fd, &file)) return -FI_EINVAL;
    RECORD("gpu %d dma-buf %lu base %p offset %lu len %zu %s\n", asked->device.cuda, file.st_ino,
           dmabuf->base_addr, dmabuf->offset, dmabuf->len, access);
    RECORD("descriptor %d\n", dmabuf->fd);
    range = (struct iovec){(char *)dmabuf->base_addr + dmabuf->offset, dmabuf->len};
  } else if (asked->iface == FI_HMEM_CUDA) {
    if (is("no-pointers")) return -FI_EFAULT;
    RECORD("gpu %d at %p len %zu %s\n", asked->device.cuda, range.iov_base, range.iov_len, access);
  }
  // No key is asked for where the provider chooses them.
  static uint64_t last_key;
  if (!plain.requested_key) plain.requested_key = ++last_key;
  if (asked->iface == FI_HMEM_CUDA && is("holds-writes")) {
    struct held *it = hold(range.iov_base, range.iov_len, domain->context);
    range.iov_base = it->shadow, it->key = plain.requested_key;
  }
  plain.mr_iov = &range, plain.iface = FI_HMEM_SYSTEM, plain.device.reserved = 0;
  int status = real_mr.regattr(domain, &plain, 0, region);
  if (status) return status;
  REPLACE((*region)->fid.ops, real_region, our_region);
  our_region.bind = bind_region, our_region.control = control_region;
  return 0;
}

static int setopt(fid_t endpoint, int level, int name, const void *value, size_t len) {
  if (name == EFA_WRITE_IN_ORDER) return is("write-lines") ? 0 : -FI_EOPNOTSUPP;
  if (!is("p2p")) return -FI_ENOPROTOOPT;
  if (name == FI_OPT_FI_HMEM_P2P && len == sizeof(int)) {
    RECORD("setopt p2p %s\n", *(const int *)value == FI_HMEM_P2P_REQUIRED ? "required" : "optional");
    return 0;
  }
  if (name == CUDA_API_PERMITTED && len == 1 && !is("needs-cuda")) {
    RECORD("setopt cuda-api %d\n", *(const char *)value);
    return 0;
  }
  return -FI_EOPNOTSUPP;
}

static int get_option(fid_t endpoint, int level, int name, void *value, size_t *len) {
  if (!is_efa || (name != EFA_EMULATED_READ && name != EFA_EMULATED_WRITE)) return -FI_ENOPROTOOPT;
  *(bool *)value = name == EFA_EMULATED_READ ? is("no-rdma-read") : is("no-rdma-write") || is_first_efa;
  return *len = sizeof(bool), 0;
}

static ssize_t write_memory(struct fid_ep *ep, const struct fi_msg_rma *asked, uint64_t flags) {
  struct fi_msg_rma plain = *asked;
  size_t len = asked->msg_iov->iov_len;
  if (is_cxi) flags &= ~FI_REMOTE_CQ_DATA;
  if (is_cxi && len <= 224 && asked->rma_iov->key < 100) RECORD("copied with CUDA\n");
  // `net` does not tell the target the length, so it travels beside EFA's 4 bytes.
  if (is_efa) plain.data = len << 32 | (uint32_t)asked->data;
  RECORD("%swrite of %zu\n", flags & FI_REMOTE_CQ_DATA ? "signalled " : "", len);
  return real_rma.writemsg(ep, &plain, flags);
}

static ssize_t read_memory(struct fid_ep *ep, void *buffer, size_t len, void *desc, fi_addr_t from,
                           uint64_t address, uint64_t key, void *context) {
  if (is("reads-fail")) return -FI_EIO;
  for (struct held *it = held; it < held + held_count; it++)
    if (it->key == key) it->read_context = context;
  return real_rma.read(ep, buffer, len, desc, from, address, key, context);
}

static ssize_t receive_diverted(struct fid_ep *ep, void *buffer, size_t len, void *desc, fi_addr_t from,
                                uint64_t tag, uint64_t ignore, void *context) {
  return real_tagged.recv(ep, diverted(buffer), len, desc, from, tag, ignore, context);
}

static ssize_t send_lossily(struct fid_ep *ep, const void *buffer, size_t len, void *desc, uint64_t data,
                            fi_addr_t to, uint64_t tag, void *context) {
  static int sends;
  if (++sends != 3) return real_tagged.senddata(ep, buffer, len, desc, data, to, tag, context);
  RECORD("lost\n");
  return lost = context, 0;
}

static ssize_t cancel_busily(fid_t endpoint, void *context) {
  static int calls;
  if (++calls % 2 == 0) return real_ep.cancel(endpoint, context);
  RECORD("refused\n");
  return -FI_EAGAIN;
}

static int endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context) {
  int status = real_domain.endpoint(domain, undressed(info), ep, context);
  // The provider opens its connections through this table too.
  if (status || info->ep_attr->type != FI_EP_RDM) return status;
  const char *unregistered = getenv("FI_CXI_DISABLE_HOST_REGISTER");
  if (is("cxi") && info->rx_attr->caps & FI_HMEM)
    RECORD("%s\n", unregistered && !strcmp(unregistered, "1") ? "receives FI_HMEM" : "cudaHostRegister");
  REPLACE((*ep)->ops, real_ep, our_ep), our_ep.setopt = setopt, our_ep.getopt = get_option;
  REPLACE((*ep)->rma, real_rma, our_rma), our_rma.writemsg = write_memory, our_rma.read = read_memory;
  REPLACE((*ep)->tagged, real_tagged, our_tagged), our_tagged.recv = receive_diverted;
  if (is("busy")) our_ep.cancel = cancel_busily;
  if (is("loses")) our_tagged.senddata = send_lossily;
  return status;
}

static void reverse(struct fi_cq_data_entry *entries, ssize_t count) {
  for (ssize_t low = 0, high = count - 1; low < high; low++, high--) {
    struct fi_cq_data_entry swapped = entries[low];
    if (swapped.flags & entries[high].flags & FI_MSG && swapped.flags & entries[high].flags & FI_RECV)
      RECORD("reordered\n");
    entries[low] = entries[high], entries[high] = swapped;
  }
}

static ssize_t read_completions(struct fid_cq *cq, void *buffer, size_t room) {
  struct fi_cq_data_entry *entries = buffer;
  if (lost) return *entries = (struct fi_cq_data_entry){.op_context = lost}, lost = NULL, 1;
  ssize_t count = real_cq.read(cq, buffer, room), kept = 0;
  if (count <= 0) return count;
  for (struct fi_cq_data_entry *it = entries; it < entries + count; it++) {
    if (is_efa && it->flags & FI_REMOTE_WRITE) it->len = it->data >> 32, it->data = (uint32_t)it->data;
    for (struct held *range = held; it->flags & FI_READ && range < held + held_count; range++)
      if (range->read_context == it->op_context) release(range), range->read_context = NULL;
    if (it->flags & FI_WRITE && is("no-acks")) RECORD("acknowledgement dropped\n");
    else entries[kept++] = *it;
  }
  if (is("reorders")) reverse(entries, kept);
  return kept ? kept : -FI_EAGAIN;
}

static int cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq, void *context) {
  int status = real_domain.cq_open(domain, attr, cq, context);
  if (!status && attr->format == FI_CQ_FORMAT_DATA)
    REPLACE((*cq)->ops, real_cq, our_cq), our_cq.read = read_completions;
  return status;
}

static int domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **new, void *context) {
  is_efa = is_of(info, "efa"), is_cxi = is_of(info, "cxi");
  is_first_efa = is_efa && info->nic && !strcmp(info->nic->device_attr->device_id, "0xefa0");
  char *card = strdup(info->domain_attr->name);
  int status = real_fabric.domain(fabric, undressed(info), new, context);
  if (status) return status;
  (*new)->fid.context = card;
  REPLACE((*new)->ops, real_domain, our_domain), REPLACE((*new)->mr, real_mr, our_mr);
  our_domain.endpoint = endpoint, our_domain.cq_open = cq_open, our_mr.regattr = regattr;
  return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context) {
  struct fi_fabric_attr plain = *attr;
  plain.prov_name = "net";
  int status = REAL(fi_fabric)(&plain, fabric, context);
  if (!status) REPLACE((*fabric)->ops, real_fabric, our_fabric), our_fabric.domain = domain;
  return status;
}
