/* A software RDMA NIC behind libibverbs' interface, for tests. docs/software-nic.md is its manual.
 *
 * Each open device is a card with a thread of its own. Callers share queues with that thread and
 * take none of its locks in the data path, so the card works on while its process does not. What
 * hardware would reject ends the process, because a failed completion could hide behind a failover. */
#pragma once
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#define REQUIRE(condition) ((condition) ? (void)0 : violation(__func__, #condition))
#define LOAD(place) atomic_load_explicit(&(place), memory_order_acquire)
#define STORE(place, value) atomic_store_explicit(&(place), value, memory_order_release)
#define OWN_LINE _Alignas(64)

enum { MAX_INLINE = 256, MAX_PORTS = 8, MAX_REGIONS = 1 << 15, MAX_EVENTS = 64, TEXT = 128 };
enum { MAX_PACKET = 64 << 10, RING_BYTES = 256 << 10 };

/* Of CLOCK_MONOTONIC, which all processes share. */
typedef uint64_t Nanoseconds;
typedef enum { IN, OUT } Way;

/* A part of a request, or the answer to one. Its payload follows it. */
typedef struct {
  OWN_LINE Nanoseconds arrival;
  uint64_t address;
  uint32_t key, immediate;
  /* The request's number on its queue pair, and its length. */
  uint32_t request, total;
  /* The part that this packet carries or, in a read, asks for. */
  uint32_t offset, len, payload;
  uint8_t opcode;
  bool wants_answer;
} Packet;

/* A packet that starts near the end runs on into the spare bytes, so none is ever split. */
typedef struct {
  OWN_LINE _Atomic uint64_t written;
  /* The writer's last sight of `read`. */
  OWN_LINE uint64_t known_read;
  OWN_LINE _Atomic uint64_t read;
  OWN_LINE char bytes[RING_BYTES + sizeof(Packet) + MAX_PACKET];
} Ring;

/* The part of a queue pair that its peer maps. */
typedef struct {
  /* The only queue pair that it listens to, or 0. The fields up to the rings are set before it. */
  _Atomic uint32_t listens_to;
  uint32_t card, first_packet;
  uint16_t lid;
  union ibv_gid gid;
  /* When the peer last said that it has no receive posted. */
  OWN_LINE _Atomic Nanoseconds peer_not_ready;
  Ring requests, answers;
} Inbox;

/* Which packets a port loses. A flow is one queue pair: the first with a packet of that kind. */
typedef enum { LOSES_NOTHING, LOSES_ALL, LOSES_LONG_FLOW, LOSES_SHORT_FLOW } Loss;

typedef struct {
  bool is_up;
  double nanoseconds_per_byte;
  Nanoseconds delay, busy_until[2];
  Loss loss;
  bool loses[2], has_lost;
  uint32_t lost_flow;
} Port;

typedef struct {
  struct ibv_mr mr;
  unsigned access;
  bool on_gpu;
} Region;

/* A write to GPU memory that the GPU does not see yet. */
typedef struct Held {
  struct Held *next;
  uint64_t address;
  size_t len;
  char bytes[];
} Held;

typedef struct {
  struct ibv_send_wr request;
  struct ibv_sge local;
  char bytes[MAX_INLINE];
} Send;

typedef struct {
  uint64_t id;
  struct ibv_sge room;
} Receive;

typedef struct Pair {
  struct ibv_qp qp;
  struct ibv_qp_init_attr shape;
  struct ibv_qp_attr attributes;
  struct ibv_ece ece;
  /* As the provider of MANA does, whose PCI vendor is 0x1414. */
  bool ignores_inline;
  Inbox *inbox, *peer;
  Send *sends;
  Receive *receives;
  /* The caller's. A request keeps its place until a completion at or after it has been polled. */
  OWN_LINE atomic_flag posting;
  _Atomic uint32_t sends_polled, receives_polled;
  OWN_LINE _Atomic uint64_t sends_posted;
  OWN_LINE _Atomic uint64_t receives_posted;
  /* The card's. */
  OWN_LINE struct Pair *next;
  uint64_t sends_transmitted, sends_done, receives_used;
  /* The sends before this one must be answered, and the receives before this one are known of. */
  uint64_t sends_awaited, receives_seen;
  uint32_t offset;
  Nanoseconds last_work, waiting_since;
  Held *arriving;
  /* The acknowledgement that is yet to leave, if it `wants_answer`. */
  Packet owed;
} Pair;

typedef struct {
  struct ibv_wc wc;
  /* Polling it frees the places before `count`. Null once its queue pair is destroyed. */
  _Atomic uint32_t *polled;
  uint32_t count;
  /* One more than its position, once it is written. As with hardware, a poll reads only entries. */
  _Atomic uint32_t stamp;
} Completion;

typedef struct {
  struct ibv_cq cq;
  OWN_LINE atomic_flag polling;
  _Atomic uint64_t taken;
  /* The card's, with its last sight of `taken`. */
  OWN_LINE uint64_t added;
  uint64_t known_taken;
  OWN_LINE Completion entries[];
} Completions;

typedef struct Card {
  struct ibv_context context;
  struct Card *next;
  uint32_t number;
  bool is_synchronous;
  pthread_t thread;
  /* It guards all below. The thread holds it for one turn at a time. */
  OWN_LINE pthread_mutex_t lock;
  _Atomic int waiters;
  bool is_closing, is_removed;
  Nanoseconds now, next_due;
  int port_count;
  Port ports[MAX_PORTS + 1];
  Pair *pairs;
  Held *held, **held_end;
  unsigned events_taken, events_added;
  struct ibv_async_event events[MAX_EVENTS];
  Region *regions[MAX_REGIONS];
} Card;

static inline Card *card_of(Pair *pair) { return (Card *)pair->qp.context; }
static inline Port *port_of(Pair *pair) { return &card_of(pair)->ports[pair->attributes.port_num]; }
static inline bool is_loopback(Pair *pair) { return pair->attributes.dest_qp_num == pair->qp.qp_num; }

/* card.c */
_Noreturn void violation(const char *function, const char *expected);
__attribute__((format(printf, 1, 2))) void journal(const char *format, ...);
void *zeroed(size_t bytes);
void lock_card(Card *card);
void unlock_card(Card *card);
/* Tells the card that there is new work. */
void kick(Card *card);
/* Whether `time` has come. If not, the card wakes then. */
bool is_due(Card *card, Nanoseconds time);
void raise_event(Card *card, enum ibv_event_type type, int port);

/* devices.c: the first line of a file of the described device. */
__attribute__((format(printf, 3, 4))) bool read_line(struct ibv_device *device, char text[TEXT], const char *name, ...);
uint16_t lid_of(struct ibv_context *context, int port);

/* ports.c */
void read_ports(Card *card);
void read_losses(Card *card);
/* Whether a packet of `pair` is lost. It is tried again, as a NIC would send it again. */
bool is_lost(Pair *pair, Way way, const Packet *packet);
/* Whether the port has time for another packet now. */
bool can_transmit(Pair *pair, uint32_t payload);
/* Takes the port's time for a packet, and returns when it will arrive. */
Nanoseconds transmit(Pair *pair, uint32_t payload);
/* Whether all of a packet has come in. If so, it has taken the port's time. */
bool has_arrived(Pair *pair, const Packet *packet);

/* wire.c */
uint32_t unique_number(void);
Inbox *map_inbox(uint32_t pair, bool is_own);
void unmap_inbox(Inbox *inbox);
void remove_inbox(uint32_t pair);
/* Room for a packet with `payload` bytes, or null. */
Packet *ring_reserve(Ring *ring, uint32_t payload);
void ring_commit(Ring *ring, Packet *packet);
Packet *ring_peek(Ring *ring);
void ring_consume(Ring *ring, Packet *packet);
void wake(uint32_t card);
/* A card announces its sleep and then looks for work once more, so that no wake is missed. */
uint32_t announce_sleep(uint32_t card);
void sleep_for(uint32_t card, uint32_t announcement, Nanoseconds time);

/* memory.c */
bool gpu_has(const char *word);
Region *local_region(Pair *pair, struct ibv_sge range, unsigned access);
Region *remote_region(Pair *pair, const Packet *packet, unsigned access);
void read_memory(Region *region, uint64_t address, void *to, size_t len);
/* Writes the payload of `packet`, a part of the message that starts at `start`. */
void write_memory(Pair *pair, Region *region, uint64_t start, const Packet *packet);
void release_held(Card *card);

/* gpu.c */
bool is_gpu_memory(uint64_t address);
void start_gpu(void);
void copy_to_gpu(uint64_t to, const void *from, size_t len);
void copy_from_gpu(void *to, uint64_t from, size_t len);

/* queues.c */
void complete_send(Pair *pair, enum ibv_wc_status status);
void complete_receive(Pair *pair, struct ibv_wc completion);
void forget_completions(Pair *pair, struct ibv_cq *cq);
extern const struct ibv_context_ops data_path;

/* transport.c: does some of a queue pair's work, and returns whether there was any. */
bool advance(Pair *pair);
