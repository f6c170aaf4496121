/* The reliable connection: a requester that sends packets, and a responder that carries them out.
 * A lost packet stays where it is until the loss ends or the requester gives up, which looks the
 * same from outside as sending it again. */
#include "nic.h"

/* Short enough that queue pairs share a port finely. Each copy from a GPU costs far more. */
enum { HOST_PACKET = 16 << 10, FOR_EVER = 7 };

static bool peer_listens(Pair *pair) {
  const struct ibv_ah_attr *route = &pair->attributes.ah_attr;
  Inbox *peer = pair->peer;
  if (!peer || LOAD(peer->listens_to) != pair->qp.qp_num) return false;
  return route->is_global ? !memcmp(&route->grh.dgid, &peer->gid, sizeof peer->gid) : route->dlid == peer->lid;
}

static void send_packet(Pair *pair, Ring *ring, Packet *packet) {
  packet->arrival = transmit(pair, packet->payload);
  ring_commit(ring, packet);
  wake(pair->peer->card);
}

static bool send_request(Pair *pair) {
  if (pair->sends_transmitted == LOAD(pair->sends_posted) || !peer_listens(pair)) return false;
  REQUIRE(pair->attributes.sq_psn == pair->peer->first_packet);
  const Send *send = &pair->sends[pair->sends_transmitted % pair->shape.cap.max_send_wr];
  const struct ibv_send_wr *request = &send->request;
  bool reads = request->opcode == IBV_WR_RDMA_READ, is_inline = request->send_flags & IBV_SEND_INLINE;
  uint32_t total = send->local.length, left = total - pair->offset;
  Region *region = is_inline || !total ? NULL : local_region(pair, send->local, reads ? IBV_ACCESS_LOCAL_WRITE : 0);
  uint32_t most = region && region->on_gpu ? MAX_PACKET : HOST_PACKET, len = left < most ? left : most;
  Packet header = {
      .address = request->wr.rdma.remote_addr, .key = request->wr.rdma.rkey, .immediate = request->imm_data,
      .request = pair->sends_transmitted, .total = total, .offset = pair->offset, .len = len,
      .payload = reads ? 0 : len, .opcode = request->opcode,
      .wants_answer = reads || (len == left && request->send_flags & IBV_SEND_SIGNALED)};
  if (is_lost(pair, OUT, &header) || !can_transmit(pair, header.payload)) return false;
  Packet *packet = ring_reserve(&pair->peer->requests, header.payload);
  if (!packet) return false;
  *packet = header;
  if (is_inline) memcpy(packet + 1, send->bytes, len);
  else if (header.payload) read_memory(region, send->local.addr + pair->offset, packet + 1, len);
  send_packet(pair, &pair->peer->requests, packet);
  pair->offset = len == left ? 0 : pair->offset + len;
  pair->sends_transmitted += len == left;
  if (header.wants_answer) pair->sends_awaited = pair->sends_transmitted;
  return true;
}

static void answer_read(Pair *pair, const Packet *packet, Packet *answer) {
  if (!packet->total) return;
  Region *region = remote_region(pair, packet, IBV_ACCESS_REMOTE_READ);
  journal("read address=%#" PRIx64 " loopback=%d\n", packet->address, is_loopback(pair));
  /* PCIe lets no read pass an earlier write of the same card. */
  if (region->on_gpu) release_held(card_of(pair));
  read_memory(region, packet->address + packet->offset, answer + 1, packet->len);
}

static void carry_out(Pair *pair, const Packet *packet, bool takes_receive) {
  bool is_send = packet->opcode >= IBV_WR_SEND;
  if (packet->total && is_send) {
    struct ibv_sge room = pair->receives[pair->receives_used % pair->shape.cap.max_recv_wr].room;
    REQUIRE(packet->total <= room.length);
    write_memory(pair, local_region(pair, room, IBV_ACCESS_LOCAL_WRITE), room.addr, packet);
  } else if (packet->total) {
    write_memory(pair, remote_region(pair, packet, IBV_ACCESS_REMOTE_WRITE), packet->address, packet);
  }
  if (!takes_receive || packet->offset + packet->len < packet->total) return;
  bool has_immediate = packet->opcode != IBV_WR_SEND;
  complete_receive(pair, (struct ibv_wc){
      .opcode = is_send ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM, .byte_len = packet->total,
      .imm_data = has_immediate ? packet->immediate : 0, .wc_flags = has_immediate ? IBV_WC_WITH_IMM : 0});
}

/* One acknowledgement stands for all before it, so requests go on while acknowledgements are lost. */
static bool acknowledge(Pair *pair) {
  if (!pair->owed.wants_answer || is_lost(pair, OUT, &pair->owed)) return false;
  Packet *answer = ring_reserve(&pair->peer->answers, 0);
  if (!answer) return false;
  *answer = pair->owed, pair->owed.wants_answer = false;
  return send_packet(pair, &pair->peer->answers, answer), true;
}

static bool take_request(Pair *pair) {
  Packet *packet = ring_peek(&pair->inbox->requests), *response = NULL;
  if (!packet || !pair->peer || is_lost(pair, IN, packet)) return false;
  bool reads = packet->opcode == IBV_WR_RDMA_READ, takes_receive = !reads && packet->opcode != IBV_WR_RDMA_WRITE;
  if (pair->receives_used == pair->receives_seen) pair->receives_seen = LOAD(pair->receives_posted);
  if (takes_receive && pair->receives_used == pair->receives_seen) {
    /* Hardware would make it wait, but with it would wait the heartbeats that Weft sends behind it. */
    REQUIRE(packet->opcode != IBV_WR_SEND);
    return STORE(pair->peer->peer_not_ready, card_of(pair)->now), false;
  }
  Packet answer = *packet;
  answer.payload = reads ? packet->len : 0;
  if (reads && (is_lost(pair, OUT, &answer) || !(response = ring_reserve(&pair->peer->answers, answer.payload))))
    return false;
  if (!has_arrived(pair, packet)) return false;
  if (reads) {
    *response = answer, pair->owed.wants_answer = false;
    answer_read(pair, packet, response);
    send_packet(pair, &pair->peer->answers, response);
  } else {
    carry_out(pair, packet, takes_receive);
    if (packet->wants_answer) pair->owed = answer;
  }
  ring_consume(&pair->inbox->requests, packet);
  return wake(pair->peer->card), true;
}

static bool take_answer(Pair *pair) {
  Packet *answer = ring_peek(&pair->inbox->answers);
  if (!answer || is_lost(pair, IN, answer) || !has_arrived(pair, answer)) return false;
  while ((uint32_t)pair->sends_done != answer->request) complete_send(pair, IBV_WC_SUCCESS);
  struct ibv_sge local = pair->sends[pair->sends_done % pair->shape.cap.max_send_wr].local;
  if (answer->payload) write_memory(pair, local_region(pair, local, IBV_ACCESS_LOCAL_WRITE), local.addr, answer);
  if (answer->offset + answer->len == answer->total) complete_send(pair, IBV_WC_SUCCESS);
  ring_consume(&pair->inbox->answers, answer);
  return true;
}

/* The error of a requester that has had no sign of its peer for all its retries, if it has. */
static enum ibv_wc_status check_retries(Pair *pair, bool has_moved) {
  const struct ibv_qp_attr *own = &pair->attributes;
  Nanoseconds now = card_of(pair)->now;
  bool waits = pair->sends_done < pair->sends_awaited || pair->sends_transmitted != LOAD(pair->sends_posted);
  if (has_moved || !waits) return pair->waiting_since = 0, IBV_WC_SUCCESS;
  if (!pair->waiting_since) pair->waiting_since = now;
  Nanoseconds not_ready = LOAD(pair->inbox->peer_not_ready);
  if (not_ready > pair->waiting_since) {
    if (own->rnr_retry != FOR_EVER) return IBV_WC_RNR_RETRY_EXC_ERR;
    pair->waiting_since = not_ready;
  }
  Nanoseconds patience = (4096ull << own->timeout) * (own->retry_cnt + 1);
  return own->timeout && now > pair->waiting_since + patience ? IBV_WC_RETRY_EXC_ERR : IBV_WC_SUCCESS;
}

static bool flush_queues(Pair *pair) {
  bool has_any = false;
  STORE(pair->inbox->listens_to, 0);
  for (; pair->sends_done != LOAD(pair->sends_posted); has_any = true) complete_send(pair, IBV_WC_WR_FLUSH_ERR);
  for (; pair->receives_used != LOAD(pair->receives_posted); has_any = true)
    complete_receive(pair, (struct ibv_wc){.status = IBV_WC_WR_FLUSH_ERR});
  return has_any;
}

bool advance(Pair *pair) {
  if (card_of(pair)->is_removed) pair->qp.state = IBV_QPS_ERR;
  if (pair->qp.state == IBV_QPS_ERR) return flush_queues(pair);
  if (pair->qp.state < IBV_QPS_RTR) return false;
  /* The short packet that ends a message does not wait for another turn. */
  bool has_moved = send_request(pair), has_responded = take_request(pair);
  if (has_moved && !pair->offset) send_request(pair);
  Packet *next = has_responded ? ring_peek(&pair->inbox->requests) : NULL;
  if (next && next->payload <= MAX_INLINE) take_request(pair);
  has_responded |= acknowledge(pair);
  has_moved |= take_answer(pair);
  enum ibv_wc_status error = check_retries(pair, has_moved);
  if (error) complete_send(pair, error), pair->qp.state = IBV_QPS_ERR;
  return has_responded || has_moved || error;
}
