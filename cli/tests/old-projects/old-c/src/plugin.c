// The old-c plugin for NCCL. weft_kit.h says what each function of the table at the end must do.
//
// So that it works before it has any hardware, a device is a network interface and a link is a TCP
// connection. Replace both with your fabric's. Each note or put is one frame: four big-endian
// words (slot, length, offset and stamp), then its bytes. One frame leaves at a time.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <weft_kit.h>

// NOTE is the slot of a frame that is a note. Frames are read in chunks, and one holds any note.
enum { MAX_DEVICES = 16, EAGER = 1024, HEADER = 16, NOTE = WEFT_KIT_SLOTS, CHUNK = 64 << 10 };

static struct { char name[IFNAMSIZ]; struct sockaddr_in address, mask; } devices[MAX_DEVICES];

typedef struct {
  int fd;
  struct { char *start; size_t len; } exposed[WEFT_KIT_SLOTS];
  // What has yet to leave: a header with any note, and then a put's source.
  char head[HEADER + WEFT_KIT_NOTE_BYTES + EAGER];
  struct rest { const char *next; size_t len; } unsent[2];
  bool putting;
  uint32_t op;
  // The frame that is arriving, and how many of its bytes are in place.
  struct { size_t slot, len, offset, stamp, done; bool open; } frame;
  uint32_t chunk[CHUNK / sizeof(uint32_t)];
  size_t filled;
} Link;

static int open_fabric(WeftKitSetup *setup) {
  struct ifaddrs *all;
  if (getifaddrs(&all)) return weft_kit_fail(errno, "cannot list the interfaces");
  size_t count = 0;
  // Loopback serves only where nothing else does.
  for (unsigned loopback = 0; loopback <= IFF_LOOPBACK && !count; loopback += IFF_LOOPBACK) {
    for (struct ifaddrs *one = all; one && count < MAX_DEVICES; one = one->ifa_next) {
      if (!one->ifa_addr || one->ifa_addr->sa_family != AF_INET) continue;
      if ((one->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) != (IFF_RUNNING | loopback)) continue;
      bool wanted = weft_kit_allows(setup, "NCCL_SOCKET_IFNAME", one->ifa_name, -1);
      for (size_t i = 0; i < count; i++) wanted &= strcmp(devices[i].name, one->ifa_name) != 0;
      if (!wanted) continue;
      snprintf(devices[count].name, IFNAMSIZ, "%s", one->ifa_name);
      memcpy(&devices[count].address, one->ifa_addr, sizeof(struct sockaddr_in));
      memcpy(&devices[count].mask, one->ifa_netmask, sizeof(struct sockaddr_in));
      char path[64];
      snprintf(path, sizeof path, "/sys/class/net/%s/device", one->ifa_name);
      WeftKitDevice device = {.name = one->ifa_name, .sysfs_path = path, .guid = count++};
      weft_kit_add_device(setup, &device);
    }
  }
  freeifaddrs(all);
  return count ? 0 : weft_kit_fail(ENODEV, "no IPv4 interface is up; check NCCL_SOCKET_IFNAME");
}

// Closes a socket on which a call has just failed.
static int abandon(int fd) {
  int error = errno;
  close(fd);
  return -error;
}

static int bound_socket(size_t device) {
  int fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (fd < 0) return -errno;
  return bind(fd, &devices[device].address, sizeof(struct sockaddr_in)) ? abandon(fd) : fd;
}

static int new_link(int fd, void **made) {
  // A link's whole part in failover is to fail when its path is silent.
  static const int options[][3] = {
      {SOL_TCP, TCP_NODELAY, 1},   {SOL_SOCKET, SO_KEEPALIVE, 1},     {SOL_TCP, TCP_KEEPIDLE, 1},
      {SOL_TCP, TCP_KEEPINTVL, 1}, {SOL_TCP, TCP_USER_TIMEOUT, 3000},
  };
  for (size_t i = 0; i < sizeof options / sizeof *options; i++)
    if (setsockopt(fd, options[i][0], options[i][1], &options[i][2], sizeof(int)))
      return abandon(fd);
  Link *link = *made = calloc(1, sizeof *link);
  if (!link) return abandon(fd);
  link->fd = fd;
  return 0;
}

static void close_link(void *link) {
  close(((Link *)link)->fd);
  free(link);
}

// An address is an IPv4 address and a port, both in network order.
static struct sockaddr_in decode(const WeftKitAddress *peer) {
  struct sockaddr_in address = {.sin_family = AF_INET};
  memcpy(&address.sin_addr, peer->bytes, 4);
  memcpy(&address.sin_port, peer->bytes + 4, 2);
  return address;
}

static int listen_on(size_t device, void **listener, WeftKitAddress *address) {
  int fd = bound_socket(device);
  if (fd < 0) return fd;
  struct sockaddr_in bound;
  if (listen(fd, SOMAXCONN) || getsockname(fd, &bound, &(socklen_t){sizeof bound}))
    return abandon(fd);
  memcpy(address->bytes, &bound.sin_addr, 4);
  memcpy(address->bytes + 4, &bound.sin_port, 2);
  address->len = 6;
  *listener = (void *)(intptr_t)fd;
  return 0;
}

static int poll_accept(void *listener, void **link) {
  int fd = accept4((intptr_t)listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (fd < 0) return errno == ECONNABORTED ? -EAGAIN : -errno;
  return new_link(fd, link);
}

static void close_listener(void *listener) { close((intptr_t)listener); }

static int dial(size_t device, const WeftKitAddress *peer, int traffic_class, void **link) {
  (void)traffic_class;
  if (peer->len != 6) return weft_kit_fail(EPROTO, "the peer's address is not one of ours");
  int fd = bound_socket(device);
  if (fd < 0) return fd;
  struct sockaddr_in to = decode(peer);
  return connect(fd, &to, sizeof to) && errno != EINPROGRESS ? abandon(fd) : new_link(fd, link);
}

static int poll_dial(void *link) {
  int fd = ((Link *)link)->fd, error;
  struct sockaddr_in peer;
  if (getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error})) return -errno;
  if (error) return -error;
  return getpeername(fd, &peer, &(socklen_t){sizeof peer}) ? -EAGAIN : 0;
}

static int reach(size_t device, const WeftKitAddress *peer) {
  in_addr_t differing = decode(peer).sin_addr.s_addr ^ devices[device].address.sin_addr.s_addr;
  bool same_subnet = !(differing & devices[device].mask.sin_addr.s_addr);
  return same_subnet ? WEFT_KIT_REACH_DIRECT : WEFT_KIT_REACH_ROUTED;
}

static void describe(const WeftKitAddress *peer, char *text, size_t size) {
  const uint8_t *b = peer->bytes;
  snprintf(text, size, "%d.%d.%d.%d:%d", b[0], b[1], b[2], b[3], b[4] << 8 | b[5]);
}

// A NIC pins the memory here, and stores its keys. Sockets need nothing.
static int register_memory(size_t device, const WeftKitMemory *memory, void **key) {
  *key = NULL;
  if (memory->dmabuf_fd < 0) return 0;
  struct stat dmabuf;
  if (fstat(memory->dmabuf_fd, &dmabuf)) return -errno;
  size_t size = dmabuf.st_size, offset = memory->dmabuf_offset;
  if (offset > size || memory->len > size - offset)
    return weft_kit_fail(EINVAL, "the memory passes the end of its dma-buf");
  char line[128];
  snprintf(line, sizeof line, "%s: registered %zu bytes at %zu in a dma-buf of %zu",
           devices[device].name, memory->len, offset, size);
  weft_kit_log(false, line);
  return 0;
}

static int push(void *opaque) {
  Link *link = opaque;
  for (struct rest *rest = link->unsent; rest < link->unsent + 2; rest++) {
    // SIGPIPE would end the job.
    ssize_t sent = rest->len ? send(link->fd, rest->next, rest->len, MSG_NOSIGNAL) : 0;
    if (sent < 0) return -errno;
    if (sent) rest->next += sent;
    if ((rest->len -= sent)) return -EAGAIN;
  }
  return 0;
}

static int begin(Link *link, uint32_t slot, uint32_t len, uint32_t offset, uint32_t stamp) {
  int status = link->putting ? -EAGAIN : push(link);
  if (status) return status;
  memcpy(link->head, (uint32_t[]){htonl(slot), htonl(len), htonl(offset), htonl(stamp)}, HEADER);
  link->unsent[0] = (struct rest){link->head, HEADER};
  return 0;
}

static int tell(void *opaque, const void *note, size_t len) {
  Link *link = opaque;
  int status = begin(link, NOTE, len, 0, 0);
  if (status) return status;
  memcpy(link->head + HEADER, note, len);
  link->unsent[0].len += len;
  return 0;
}

static int expose(void *link, uint8_t slot, const WeftKitSpan *buffer, WeftKitTarget *target) {
  ((Link *)link)->exposed[slot].start = buffer->address;
  ((Link *)link)->exposed[slot].len = buffer->len;
  target->key = slot;
  return 0;
}

static void withdraw(void *link, uint8_t slot) { ((Link *)link)->exposed[slot].len = 0; }

static int put(void *opaque, const WeftKitPut *put) {
  Link *link = opaque;
  int status = begin(link, put->target.key, put->source.len, put->offset, put->stamp);
  if (status) return status;
  link->unsent[1] = (struct rest){put->source.address, put->source.len};
  link->putting = true;
  link->op = put->op;
  return 0;
}

// Takes one header or one chunk, or returns -EAGAIN.
static int receive(Link *link, WeftKitEvents *events) {
  size_t slot = link->frame.slot, len = link->frame.len, done = link->frame.done;
  size_t wanted = !link->frame.open ? HEADER : len - done < CHUNK ? len - done : CHUNK;
  while (link->filled < wanted) {
    ssize_t got = recv(link->fd, (char *)link->chunk + link->filled, wanted - link->filled, 0);
    if (got <= 0) return got ? -errno : weft_kit_fail(ECONNRESET, "the peer closed the link");
    link->filled += got;
  }
  link->filled = 0;
  if (!link->frame.open) {
    const uint32_t *word = link->chunk;
    link->frame = (typeof(link->frame)){
        ntohl(word[0]), ntohl(word[1]), ntohl(word[2]), ntohl(word[3]), .open = true};
    return 0;
  }
  link->frame.open = (link->frame.done += wanted) < len;
  if (slot == NOTE && len == wanted) {
    weft_kit_note(events, link->chunk, len);
  } else if (slot < NOTE && len && link->frame.offset + len <= link->exposed[slot].len) {
    char *to = link->exposed[slot].start + link->frame.offset + done;
    weft_kit_copy_in_order(to, link->chunk, wanted);
    if (!link->frame.open) weft_kit_landed(events, link->frame.stamp, len);
  } else {
    return weft_kit_fail(EPROTO, "the peer sent a frame that fits no buffer");
  }
  return 0;
}

static int poll_link(void *opaque, WeftKitEvents *events) {
  Link *link = opaque;
  int status = 0;
  // The bound keeps a fast peer from holding the caller.
  for (int turn = 0; turn < 64 && !status; turn++) status = receive(link, events);
  if (status && status != -EAGAIN) return status;
  status = push(link);
  if (!status && link->putting) {
    link->putting = false;
    weft_kit_sent(events, link->op);
  }
  return status;
}

static const WeftKitFabric fabric = {
    .version = WEFT_KIT_VERSION,
    .eager_limit = EAGER,
    .open = open_fabric,
    .listen = listen_on,
    .poll_accept = poll_accept,
    .close_listener = close_listener,
    .dial = dial,
    .poll_dial = poll_dial,
    .close_link = close_link,
    .register_memory = register_memory,
    .reach = reach,
    .describe = describe,
    .tell = tell,
    .expose = expose,
    .withdraw = withdraw,
    .put = put,
    .push = push,
    .poll = poll_link,
};

WEFT_KIT_PLUGIN("old-c", fabric);
