/* Weft's kit for vendors who write in C or C++. Fill in a WeftKitFabric, name it with
 * WEFT_KIT_PLUGIN, and link with -shared and `pkg-config --libs weft-kit`. The result is an NCCL
 * net plugin. `weft new NAME --lang c` writes a whole project.
 *
 * Generated from plugin-api/c by `make generate`. SPDX-License-Identifier: Apache-2.0 OR MIT */
#ifndef WEFT_KIT_H
#define WEFT_KIT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// The layout of `WeftKitFabric` and of all that it mentions.
#define WEFT_KIT_VERSION 1

// The longest address.
#define WEFT_KIT_ADDRESS_BYTES 88

// The longest note. From the end that dialled, a note may be longer by `eager_limit`.
#define WEFT_KIT_NOTE_BYTES 1024

// The number of buffers that can be exposed on one link at once.
#define WEFT_KIT_SLOTS 256

// The GPU polls a flag at the end of each line of this many bytes.
#define WEFT_KIT_LINE 128

// From `reach`: there is no path.
#define WEFT_KIT_REACH_NEVER 0

// From `reach`: there may be a path.
#define WEFT_KIT_REACH_ROUTED 1

// From `reach`: both are on one subnet.
#define WEFT_KIT_REACH_DIRECT 2

// Takes a link's events during `poll`. Reporting one never calls back into the fabric.
typedef struct WeftKitEvents WeftKitEvents;

// Collects the devices during `open`.
typedef struct WeftKitSetup WeftKitSetup;

// One network port, as NCCL's topology search sees it. Only `name` is required.
typedef struct WeftKitDevice {
  // Unique on this host.
  const char *name;
  // Its `device` link in sysfs, such as /sys/class/net/eth0/device. NULL if it is virtual.
  const char *sysfs_path;
  // Devices equal in `guid` and `port` share one bandwidth budget, under multi-node NVLink even
  // between hosts.
  uint64_t guid;
  // The port's number on its card.
  uint32_t port;
  // Link speed in Mbit/s; 0 stands for 10 Gbit/s.
  uint32_t speed_mbps;
  // One-way latency in microseconds; 0 leaves NCCL's own estimate.
  float latency_us;
  // It reads and writes GPU memory named by a pointer. Like `dmabuf`, this requires `flush`,
  // and promises that each aligned line becomes visible whole.
  bool cuda;
  // It registers GPU memory named by a dma-buf.
  bool dmabuf;
  // A receive into GPU memory needs a flush whatever the topology.
  bool force_flush;
} WeftKitDevice;

// Where a device listens, in the fabric's own encoding. It comes from a peer, so check it.
typedef struct WeftKitAddress {
  // The encoding.
  uint8_t bytes[WEFT_KIT_ADDRESS_BYTES];
  // How many of the bytes are used.
  size_t len;
} WeftKitAddress;

// A range of the caller's memory, offered for registration.
typedef struct WeftKitMemory {
  // The first byte.
  void *address;
  // The length in bytes.
  size_t len;
  // It is GPU memory, which the CPU must not touch.
  bool on_gpu;
  // The dma-buf that backs it, or -1. The descriptor is only borrowed.
  int dmabuf_fd;
  // Where the range starts within the dma-buf.
  uint64_t dmabuf_offset;
} WeftKitMemory;

// A non-empty range of registered memory.
typedef struct WeftKitSpan {
  // The first byte.
  void *address;
  // The length in bytes.
  size_t len;
  // It is GPU memory, which the CPU must not touch.
  bool on_gpu;
  // What `register_memory` stored, for this memory and the link's device.
  void *key;
} WeftKitSpan;

// Names an exposed buffer to the peer: an address and a remote key, say, or just the slot.
typedef struct WeftKitTarget {
  // The fabric's first word.
  uint64_t address;
  // The fabric's second word.
  uint64_t key;
} WeftKitTarget;

// One write into a buffer that the peer exposed. A buffer takes several, in any order.
typedef struct WeftKitPut {
  // The bytes.
  WeftKitSpan source;
  // What the peer's `expose` stored.
  WeftKitTarget target;
  // Where the bytes go within that buffer: a multiple of `WEFT_KIT_LINE`.
  size_t offset;
  // For `weft_kit_sent` at this end.
  uint32_t op;
  // For `weft_kit_landed` at the peer, like the immediate of an RDMA write.
  uint32_t stamp;
} WeftKitPut;

// A kind of network. A link is one reliable path between two devices: it carries small ordered
// notes both ways, and puts from the end that dialled into buffers that the other end exposed.
//
// Unless it says otherwise, a function returns 0 or a negative errno. None waits for a peer, and
// the structures that it is passed last only for the call. Calls come from any thread, one at a
// time for each link or listener. After a failure a link is only closed, and the kit dials
// another. An optional function may be NULL.
typedef struct WeftKitFabric {
  // `WEFT_KIT_VERSION`.
  uint32_t version;
  // Host messages up to this size travel inside a note. At most 64 KiB.
  size_t eager_limit;
  // Longer messages are cut into puts of about this size; 0 stands for 1 MiB.
  size_t piece_bytes;
  // Finds the devices and passes each to `weft_kit_add_device`. It is called again only if the
  // plugin failed to start, so the fabric's state may be static.
  int (*open)(WeftKitSetup *setup);
  // Starts listening for any number of links.
  int (*listen)(size_t device, void **listener, WeftKitAddress *address);
  // Stores a link that a peer opened, or returns -EAGAIN. Strangers are no failure.
  int (*poll_accept)(void *listener, void **link);
  // Frees a listener. Its links outlive it.
  void (*close_listener)(void *listener);
  // Starts opening a link. `traffic_class` is NCCL's, or -1.
  int (*dial)(size_t device, const WeftKitAddress *peer, int traffic_class, void **link);
  // Returns -EAGAIN until a dialled link is open. The kit supplies the deadline and the retries.
  // Here and from `dial`, -ECONNREFUSED means that the listener no longer exists.
  int (*poll_dial)(void *link);
  // Frees a link, open or not. Once it returns, no thread, kernel operation or device may touch
  // the link's exposed buffers or the sources of its puts.
  void (*close_link)(void *link);
  // Optional. Registers memory with a device, and stores a key. The kit caches it.
  int (*register_memory)(size_t device, const WeftKitMemory *memory, void **key);
  // Optional. Ends a registration.
  void (*deregister_memory)(void *key);
  // Optional. Returns one of `WEFT_KIT_REACH_*`, by which the kit pairs two hosts' devices.
  int (*reach)(size_t device, const WeftKitAddress *peer);
  // Optional. Writes an address as a person would, as `snprintf` does.
  void (*describe)(const WeftKitAddress *peer, char *text, size_t size);
  // Copies a note for delivery after all earlier notes. -EAGAIN means that the link is full and
  // nothing happened, which a new link may not say of its first note.
  int (*tell)(void *link, const void *note, size_t len);
  // Lets the peer put into a buffer until `slot` is withdrawn. Each line must be written whole
  // or in address order, as `weft_kit_copy_in_order` does.
  int (*expose)(void *link,
                uint8_t slot,
                const WeftKitSpan *buffer,
                WeftKitTarget *target);
  // Optional. No more puts will come for `slot`. A link that places bytes in software rejects
  // any that do.
  void (*withdraw)(void *link, uint8_t slot);
  // Starts a put, which may read its source until `weft_kit_sent`. -EAGAIN is as for `tell`.
  int (*put)(void *link, const WeftKitPut *put);
  // Optional unless a device reaches GPU memory. Starts making what has landed there visible to
  // the GPU. `last` lies in the newest such buffer. -EAGAIN is as for `tell`.
  int (*flush)(void *link, uint32_t op, const WeftKitSpan *last);
  // Optional. Follows each batch of notes, puts and flushes, so that a link may start them in
  // one go. Returns -EAGAIN if some note needs a further call in order to arrive.
  int (*push)(void *link);
  // Advances the link, and reports what happened to `events`. Notes that arrived before a
  // failure are reported first. -EAGAIN is as good as 0.
  int (*poll)(void *link, WeftKitEvents *events);
  // Optional. Runs about ten times a second, with a monotonic time. Fails if the path has
  // stopped answering, but not because the peer makes no calls.
  int (*tend)(void *link, uint64_t now_us);
  // Optional. Returns how many packets the link has sent again.
  uint64_t (*retransmits)(void *link);
} WeftKitFabric;

// Adds a copy of a device. Devices are numbered from 0 in the order of these calls.
void weft_kit_add_device(WeftKitSetup *setup, const WeftKitDevice *device);

// A `guid` for a card that has none of its own. It differs between hosts, and all processes of one
// host get the same for one `name`.
uint64_t weft_kit_guid_on_this_host(const char *name);

// Whether the list in the environment variable `variable` allows a device. It has the grammar of
// NCCL_SOCKET_IFNAME, or of NCCL_IB_HCA unless `port` is -1. An unset variable allows all.
bool weft_kit_allows(WeftKitSetup *setup, const char *variable, const char *name, int port);

// Reports the peer's next note.
void weft_kit_note(WeftKitEvents *events, const void *note, size_t len);

// Reports that a put no longer reads its source.
void weft_kit_sent(WeftKitEvents *events, uint32_t op);

// Reports that all the bytes of one of the peer's puts are in place.
void weft_kit_landed(WeftKitEvents *events, uint32_t stamp, size_t len);

// Reports that a flush is done.
void weft_kit_flushed(WeftKitEvents *events, uint32_t op);

// Copies into an exposed host buffer so that the GPU sees no flag before the data that it guards,
// which `memcpy` does not promise.
void weft_kit_copy_in_order(void *to, const void *from, size_t len);

// Writes a line to NCCL's log: a warning, or else one that shows under NCCL_DEBUG=INFO.
void weft_kit_log(bool warning, const char *message);

// Returns `-error`, and says what failed, for use as `return weft_kit_fail(EIO, "...")`.
int weft_kit_fail(int error, const char *message);

// Like `socket`, but the result never blocks, and is closed in a forked child, which would
// otherwise hide this process's death from its peers. Returns it, or a negative errno.
int weft_kit_socket(int domain, int kind, int protocol);

// The same for `accept`, on a listener that does not block.
int weft_kit_accept(int listener);

// Closes a socket from `weft_kit_socket` or `weft_kit_accept`. Never use `close` on one.
void weft_kit_close(int socket);

// Makes the constant WeftKitFabric `table` this library's plugin. The string literal `name` is the
// net name, which NCCL_NET selects. Use it once, at file scope.
#define WEFT_KIT_PLUGIN(name, table) \
  const char weft_kit_name[] = name; \
  const WeftKitFabric *const weft_kit_fabric = &(table)

// Defined by WEFT_KIT_PLUGIN.
extern const char weft_kit_name[];

// Defined by WEFT_KIT_PLUGIN.
extern const WeftKitFabric *const weft_kit_fabric;

#ifdef __cplusplus
}
#endif

#endif
