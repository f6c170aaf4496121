/* An open device: its thread, its lock and its events. */
#include "nic.h"

#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* The ports' files are read this often. */
static const Nanoseconds TICK = 20 * 1000 * 1000;
/* A queue pair that has had no work for this long is idle. */
static const Nanoseconds IDLE = 1000 * 1000;

static pthread_mutex_t cards_lock = PTHREAD_MUTEX_INITIALIZER;
static Card *cards;

void violation(const char *function, const char *expected) {
  fprintf(stderr, "software NIC: %s expected %s\n", function, expected);
  abort();
}

void journal(const char *format, ...) {
  const char *path = getenv("STAND_IN_JOURNAL");
  int file = path ? open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0644) : -1;
  if (file < 0) return;
  va_list arguments;
  va_start(arguments, format);
  vdprintf(file, format, arguments);
  va_end(arguments);
  close(file);
}

void *zeroed(size_t bytes) {
  void *memory = aligned_alloc(64, bytes / 64 * 64 + 64);
  REQUIRE(memory);
  return memset(memory, 0, bytes);
}

static Nanoseconds clock_now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}

void lock_card(Card *card) {
  card->waiters++;
  pthread_mutex_lock(&card->lock);
  card->waiters--;
}

void unlock_card(Card *card) { pthread_mutex_unlock(&card->lock); }

bool is_due(Card *card, Nanoseconds time) {
  if (time > card->now && time < card->next_due) card->next_due = time;
  return time <= card->now;
}

/* Each queue pair moves about one packet each way, so that they share their port. Hardware spends
 * no time on idle queue pairs, so only a `thorough` turn looks at those. */
static bool take_turn(Card *card, bool thorough) {
  Pair **first_worker = NULL, **link = &card->pairs;
  card->now = clock_now();
  card->next_due = card->now + TICK;
  for (Pair *pair; (pair = *link); link = &pair->next) {
    if (!(thorough || card->now < pair->last_work + IDLE) || !advance(pair)) continue;
    pair->last_work = card->now = clock_now();
    first_worker = first_worker ?: link;
  }
  /* It goes to the back, or it would take every free moment of a full port. */
  if (first_worker && (*first_worker)->next) {
    Pair *pair = *first_worker;
    *first_worker = pair->next, pair->next = NULL, *link = pair;
  }
  return first_worker;
}

static void *run_card(void *argument) {
  Card *card = argument;
  const Nanoseconds spin = 1000ull * atoi(getenv("STAND_IN_SPIN_US") ?: "0");
  Nanoseconds last_work = 0, next_tick = 0;
  uint32_t announcement = 0;
  bool has_slept = false;
  for (unsigned turn = 0;; turn++) {
    pthread_mutex_lock(&card->lock);
    if (card->is_closing) return unlock_card(card), NULL;
    if (card->now >= next_tick) read_ports(card), next_tick = card->now + TICK;
    /* A test may begin a loss on a quiet link, and then send the one message that it should hit. */
    else if (has_slept) read_losses(card);
    has_slept = false;
    bool has_worked = take_turn(card, turn % 16 == 0 || card->now >= last_work + spin);
    Nanoseconds now = card->now, due = card->next_due;
    unlock_card(card);
    if (has_worked) last_work = now;
    if (has_worked || now < last_work + spin) {
      announcement = 0;
      /* The mutex is not fair. */
      if (card->waiters) usleep(20);
    } else if (!announcement) {
      announcement = announce_sleep(card->number);
    } else {
      sleep_for(card->number, announcement, due > now ? due - now : 0);
      announcement = 0, has_slept = true;
    }
  }
}

/* Instruction counts leave this function out by its name. */
__attribute__((noinline, noclone)) static void work_for_the_card(Card *card) {
  lock_card(card);
  while (take_turn(card, true) || card->next_due < card->now + TICK / 2) {}
  unlock_card(card);
}

void kick(Card *card) {
  if (card->is_synchronous) work_for_the_card(card);
  else wake(card->number);
}

void raise_event(Card *card, enum ibv_event_type type, int port) {
  if (card->events_added - card->events_taken == MAX_EVENTS) return;
  card->events[card->events_added++ % MAX_EVENTS] =
      (struct ibv_async_event){.element.port_num = port, .event_type = type};
  REQUIRE(!eventfd_write(card->context.async_fd, 1));
}

/* It blocks unless the caller has changed the descriptor. */
int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
  Card *card = (Card *)context;
  eventfd_t one;
  if (eventfd_read(context->async_fd, &one)) return -1;
  lock_card(card);
  *event = card->events[card->events_taken++ % MAX_EVENTS];
  return unlock_card(card), 0;
}

void ibv_ack_async_event(struct ibv_async_event *) {}

const char *ibv_event_type_str(enum ibv_event_type type) {
  return type == IBV_EVENT_PORT_ACTIVE ? "port active" : type == IBV_EVENT_PORT_ERR ? "port error" : "device removed";
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
  Card *card = zeroed(sizeof *card);
  char text[TEXT];
  card->context = (struct ibv_context){
      .device = device, .ops = data_path, .async_fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE)};
  card->number = unique_number();
  card->is_synchronous = getenv("STAND_IN_SYNCHRONOUS");
  card->held_end = &card->held;
  while (read_line(device, text, "ports/%d/state", card->port_count + 1)) card->port_count++;
  REQUIRE(card->port_count <= MAX_PORTS);
  pthread_mutex_init(&card->lock, NULL);
  read_ports(card);

  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  REQUIRE(!pthread_create(&card->thread, NULL, run_card, card));
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_setname_np(card->thread, "software-nic");
  pthread_mutex_lock(&cards_lock);
  card->next = cards, cards = card;
  pthread_mutex_unlock(&cards_lock);
  return &card->context;
}

/* For the stand-in CUDA driver's flush. */
void flush_every_card(void) {
  pthread_mutex_lock(&cards_lock);
  for (Card *card = cards; card; card = card->next) lock_card(card), release_held(card), unlock_card(card);
  pthread_mutex_unlock(&cards_lock);
}

int ibv_close_device(struct ibv_context *context) {
  Card *card = (Card *)context, **link = &cards;
  pthread_mutex_lock(&cards_lock);
  while (*link != card) link = &(*link)->next;
  *link = card->next;
  pthread_mutex_unlock(&cards_lock);
  lock_card(card);
  REQUIRE(!card->pairs);
  card->is_closing = true;
  unlock_card(card);
  wake(card->number);
  pthread_join(card->thread, NULL);
  return close(context->async_fd), free(card), 0;
}
