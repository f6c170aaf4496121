/* A port's cable: its state, rate, delay and losses, as its files say at present. */
#include "nic.h"

#include <fcntl.h>
#include <unistd.h>

/* The headers of a packet on a real wire, and the most that one carries. */
enum { HEADER_BYTES = 32, MTU = 4096, LONG_PAYLOAD = 1200 };
/* A port takes packets this far ahead, so that it stays full while its thread does other work. */
static const Nanoseconds LEAD = 8000;

static double read_number(Card *card, int number, const char *name) {
  char text[TEXT];
  return read_line(card->context.device, text, "ports/%d/%s", number, name) ? atof(text) : 0;
}

static void read_loss(Card *card, int number) {
  Port *port = &card->ports[number];
  char text[TEXT] = "";
  read_line(card->context.device, text, "ports/%d/drop", number);
  Loss loss = strstr(text, "all")     ? LOSES_ALL
              : strstr(text, "long")  ? LOSES_LONG_FLOW
              : strstr(text, "short") ? LOSES_SHORT_FLOW
                                      : LOSES_NOTHING;
  if (loss != port->loss) port->lost_flow = 0, port->has_lost = false;
  port->loss = loss, port->loses[IN] = strstr(text, "in"), port->loses[OUT] = strstr(text, "out");
}

void read_losses(Card *card) {
  for (int number = 1; number <= card->port_count; number++) read_loss(card, number);
}

void read_ports(Card *card) {
  char text[TEXT];
  if (!card->is_removed && read_line(card->context.device, text, "removed")) {
    card->is_removed = true;
    release_held(card);
    raise_event(card, IBV_EVENT_DEVICE_FATAL, 0);
  }
  for (int number = 1; number <= card->port_count && !card->is_removed; number++) {
    Port *port = &card->ports[number];
    bool is_up = read_number(card, number, "state") == IBV_PORT_ACTIVE, has_started = card->now;
    if (has_started && is_up != port->is_up)
      raise_event(card, is_up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR, number);
    /* A real CUDA driver's flush cannot reach them, and no read can now. */
    if (port->is_up && !is_up) release_held(card);
    port->is_up = is_up;
    double gigabits = read_number(card, number, "true_rate") ?: read_number(card, number, "rate");
    port->nanoseconds_per_byte = gigabits > 0 ? 8 / gigabits : 0;
    port->delay = 1000 * read_number(card, number, "delay");
    read_loss(card, number);
  }
}

/* A test must know that its fault has met a packet. */
static void note_loss(Pair *pair) {
  char path[512];
  snprintf(path, sizeof path, "%s/ports/%d/dropped", pair->qp.context->device->ibdev_path, pair->attributes.port_num);
  close(open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0644));
  port_of(pair)->has_lost = true;
}

bool is_lost(Pair *pair, Way way, const Packet *packet) {
  Port *port = port_of(pair);
  if (!port->is_up) return true;
  if (port->loss == LOSES_NOTHING || !port->loses[way] || is_loopback(pair)) return false;
  bool is_long = packet->payload > LONG_PAYLOAD;
  if (!port->lost_flow && packet->payload && is_long == (port->loss == LOSES_LONG_FLOW))
    port->lost_flow = pair->qp.qp_num;
  if (port->loss != LOSES_ALL && port->lost_flow != pair->qp.qp_num) return false;
  if (!port->has_lost) note_loss(pair);
  return true;
}

static Nanoseconds time_on_wire(Port *port, uint32_t payload) {
  return port->nanoseconds_per_byte * (payload + HEADER_BYTES * (1 + payload / MTU));
}

/* Hardware lets queue pairs take turns at every MTU, so a short packet waits for one at most. */
static bool is_short(uint32_t payload) { return payload <= MAX_INLINE; }

bool can_transmit(Pair *pair, uint32_t payload) {
  Nanoseconds busy_until = port_of(pair)->busy_until[OUT];
  if (is_loopback(pair) || is_short(payload)) return true;
  return busy_until < LEAD || is_due(card_of(pair), busy_until - LEAD);
}

Nanoseconds transmit(Pair *pair, uint32_t payload) {
  Port *port = port_of(pair);
  Nanoseconds now = card_of(pair)->now, *busy_until = &port->busy_until[OUT];
  if (is_loopback(pair)) return now;
  Nanoseconds start = *busy_until > now ? *busy_until : now, next_turn = now + time_on_wire(port, MTU);
  *busy_until = start + time_on_wire(port, payload);
  if (is_short(payload) && next_turn < start) start = next_turn;
  return start + time_on_wire(port, payload) + port->delay;
}

/* Its bytes come in while they leave the sender, unless this port is slower or has other senders. */
bool has_arrived(Pair *pair, const Packet *packet) {
  Port *port = port_of(pair);
  if (is_loopback(pair)) return true;
  Nanoseconds queued = port->busy_until[IN] + time_on_wire(port, packet->payload);
  Nanoseconds end = queued > packet->arrival && !is_short(packet->payload) ? queued : packet->arrival;
  if (!is_due(card_of(pair), end)) return false;
  /* Packets of different queue pairs are taken out of order, which must not cost the port time. */
  port->busy_until[IN] = end > queued + LEAD * 8 ? end - LEAD * 8 : queued;
  return true;
}
