/* The queues between a caller and its card: posting work, and polling completions. */
#include "nic.h"

#include <sched.h>

/* The data path stays out of the C library, whose instructions would be counted as the caller's. */
static void enter(atomic_flag *flag) {
  while (atomic_flag_test_and_set_explicit(flag, memory_order_acquire)) sched_yield();
}
static void leave(atomic_flag *flag) { atomic_flag_clear_explicit(flag, memory_order_release); }

static void copy_inline(char *to, const char *from, size_t len) {
  typedef uint64_t __attribute__((aligned(1), may_alias)) Word;
  for (; len >= 8; to += 8, from += 8, len -= 8) *(volatile Word *)to = *(Word *)from;
  while (len--) *(volatile char *)to++ = *from++;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **) {
  Pair *pair = (Pair *)qp;
  const struct ibv_qp_cap *cap = &pair->shape.cap;
  enter(&pair->posting);
  uint64_t posted = LOAD(pair->sends_posted);
  for (; request; request = request->next) {
    REQUIRE(qp->state == IBV_QPS_RTS || qp->state == IBV_QPS_ERR);
    REQUIRE(request->opcode <= IBV_WR_RDMA_READ && (unsigned)request->num_sge <= cap->max_send_sge);
    REQUIRE((uint32_t)posted - LOAD(pair->sends_polled) < cap->max_send_wr);
    Send *send = &pair->sends[posted++ % cap->max_send_wr];
    send->request = *request;
    send->local = request->num_sge ? *request->sg_list : (struct ibv_sge){};
    if (pair->shape.sq_sig_all) send->request.send_flags |= IBV_SEND_SIGNALED;
    if (pair->ignores_inline) send->request.send_flags &= ~IBV_SEND_INLINE;
    if (send->request.send_flags & IBV_SEND_INLINE) {
      REQUIRE(send->local.length <= cap->max_inline_data && request->opcode != IBV_WR_RDMA_READ);
      copy_inline(send->bytes, (char *)send->local.addr, send->local.length);
    }
  }
  STORE(pair->sends_posted, posted);
  leave(&pair->posting);
  return kick(card_of(pair)), 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **) {
  Pair *pair = (Pair *)qp;
  const struct ibv_qp_cap *cap = &pair->shape.cap;
  enter(&pair->posting);
  uint64_t posted = LOAD(pair->receives_posted);
  for (; request; request = request->next) {
    REQUIRE(qp->state != IBV_QPS_RESET && (unsigned)request->num_sge <= cap->max_recv_sge);
    REQUIRE((uint32_t)posted - LOAD(pair->receives_polled) < cap->max_recv_wr);
    pair->receives[posted++ % cap->max_recv_wr] =
        (Receive){request->wr_id, request->num_sge ? *request->sg_list : (struct ibv_sge){}};
  }
  STORE(pair->receives_posted, posted);
  leave(&pair->posting);
  return kick(card_of(pair)), 0;
}

/* The entry at `position`, or null if the card has not written it. */
static Completion *entry_at(Completions *queue, uint64_t position) {
  Completion *entry = &queue->entries[position % queue->cq.cqe];
  return LOAD(entry->stamp) == (uint32_t)position + 1 ? entry : NULL;
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *completions) {
  Completions *queue = (Completions *)cq;
  int count = 0;
  if (!entry_at(queue, LOAD(queue->taken))) return 0;
  enter(&queue->polling);
  uint64_t taken = LOAD(queue->taken);
  for (Completion *entry; count < room && (entry = entry_at(queue, taken)); taken++)
    if (entry->polled) completions[count++] = entry->wc, STORE(*entry->polled, entry->count);
  STORE(queue->taken, taken);
  leave(&queue->polling);
  return count;
}

const struct ibv_context_ops data_path = {.post_send = post_send, .post_recv = post_recv, .poll_cq = poll_cq};

static void complete(Pair *pair, struct ibv_cq *cq, struct ibv_wc wc, _Atomic uint32_t *polled, uint32_t count) {
  Completions *queue = (Completions *)cq;
  if (queue->added - queue->known_taken >= (unsigned)cq->cqe) queue->known_taken = LOAD(queue->taken);
  REQUIRE(queue->added - queue->known_taken < (unsigned)cq->cqe);
  /* Of a failed completion, little more than the id is defined. */
  if (wc.status) wc = (struct ibv_wc){wc.wr_id, wc.status, .opcode = -1};
  wc.qp_num = pair->qp.qp_num;
  Completion *entry = &queue->entries[queue->added++ % cq->cqe];
  entry->wc = wc, entry->polled = polled, entry->count = count;
  STORE(entry->stamp, queue->added);
}

/* Ends the oldest send. */
void complete_send(Pair *pair, enum ibv_wc_status status) {
  Send *send = &pair->sends[pair->sends_done++ % pair->shape.cap.max_send_wr];
  if (status == IBV_WC_SUCCESS && !(send->request.send_flags & IBV_SEND_SIGNALED)) return;
  enum ibv_wc_opcode opcode = send->request.opcode == IBV_WR_RDMA_READ ? IBV_WC_RDMA_READ
                              : send->request.opcode >= IBV_WR_SEND    ? IBV_WC_SEND
                                                                       : IBV_WC_RDMA_WRITE;
  struct ibv_wc completion = {.wr_id = send->request.wr_id, .status = status, .opcode = opcode};
  complete(pair, pair->qp.send_cq, completion, &pair->sends_polled, pair->sends_done);
}

/* Ends the oldest receive. */
void complete_receive(Pair *pair, struct ibv_wc completion) {
  completion.wr_id = pair->receives[pair->receives_used++ % pair->shape.cap.max_recv_wr].id;
  complete(pair, pair->qp.recv_cq, completion, &pair->receives_polled, pair->receives_used);
}

void forget_completions(Pair *pair, struct ibv_cq *cq) {
  Completions *queue = (Completions *)cq;
  enter(&queue->polling);
  for (uint64_t at = LOAD(queue->taken); at != queue->added; at++)
    if (queue->entries[at % cq->cqe].wc.qp_num == pair->qp.qp_num) queue->entries[at % cq->cqe].polled = NULL;
  leave(&queue->polling);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *owner, struct ibv_comp_channel *, int) {
  if (((Card *)context)->is_removed) return errno = EIO, NULL;
  Completions *queue = zeroed(sizeof *queue + size * sizeof *queue->entries);
  queue->cq = (struct ibv_cq){.context = context, .cq_context = owner, .cqe = size};
  return &queue->cq;
}

int ibv_destroy_cq(struct ibv_cq *cq) {
  Card *card = (Card *)cq->context;
  lock_card(card);
  for (Pair *pair = card->pairs; pair; pair = pair->next) REQUIRE(pair->qp.send_cq != cq && pair->qp.recv_cq != cq);
  return unlock_card(card), free(cq), 0;
}

const char *ibv_wc_status_str(enum ibv_wc_status status) {
  return status == IBV_WC_WR_FLUSH_ERR ? "flushed" : status ? "no answer" : "success";
}
