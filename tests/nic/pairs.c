/* The life of a reliable queue pair: its creation, its states and its end. */
#include "nic.h"

/* The fields that each change of state must give. */
static const int FIELDS[] = {
    [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
    [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                    IBV_QP_MIN_RNR_TIMER,
    [IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
};

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted) {
  Card *card = (Card *)pd->context;
  unsigned most_inline = atoi(getenv("STAND_IN_INLINE") ?: "256");
  REQUIRE(wanted->qp_type == IBV_QPT_RC && !wanted->srq && most_inline <= MAX_INLINE);
  REQUIRE(wanted->send_cq->context == pd->context && wanted->recv_cq->context == pd->context);
  if (card->is_removed) return errno = EIO, NULL;
  if (wanted->cap.max_send_sge > 1 || wanted->cap.max_recv_sge > 1) return errno = EINVAL, NULL;
  if (wanted->cap.max_inline_data > most_inline) {
    if (!getenv("STAND_IN_INLINE_CLAMP")) return errno = EINVAL, NULL;
    wanted->cap.max_inline_data = most_inline;
  }
  uint32_t number = unique_number();
  Inbox *inbox = map_inbox(number, true);
  if (!inbox) return NULL;
  Pair *pair = zeroed(sizeof *pair);
  pair->qp = (struct ibv_qp){.context = pd->context, .qp_context = wanted->qp_context, .pd = pd, .qp_num = number,
                             .send_cq = wanted->send_cq, .recv_cq = wanted->recv_cq, .qp_type = IBV_QPT_RC};
  pair->shape = *wanted, pair->inbox = inbox, inbox->card = card->number;
  char vendor[TEXT];
  pair->ignores_inline = read_line(pd->context->device, vendor, "device/vendor") && !strcmp(vendor, "0x1414");
  pair->sends = calloc(wanted->cap.max_send_wr, sizeof *pair->sends);
  pair->receives = calloc(wanted->cap.max_recv_wr, sizeof *pair->receives);
  lock_card(card);
  pair->next = card->pairs, card->pairs = pair;
  return unlock_card(card), &pair->qp;
}

static int become_initial(Pair *pair, const struct ibv_qp_attr *given) {
  char text[TEXT];
  struct ibv_device *device = pair->qp.context->device;
  REQUIRE(given->port_num >= 1 && given->port_num <= card_of(pair)->port_count);
  bool has_table = read_line(device, text, "ports/%d/pkeys/0", given->port_num);
  if (has_table && !read_line(device, text, "ports/%d/pkeys/%d", given->port_num, given->pkey_index)) return EINVAL;
  pair->attributes.port_num = given->port_num, pair->attributes.pkey_index = given->pkey_index;
  pair->attributes.qp_access_flags = given->qp_access_flags;
  return 0;
}

static int become_ready_to_receive(Pair *pair, const struct ibv_qp_attr *given) {
  const struct ibv_ah_attr *route = &given->ah_attr;
  Inbox *inbox = pair->inbox;
  REQUIRE(route->port_num == pair->attributes.port_num);
  inbox->lid = lid_of(pair->qp.context, route->port_num);
  REQUIRE(inbox->lid || route->is_global);
  int index = route->is_global ? route->grh.sgid_index : 0;
  if (ibv_query_gid(pair->qp.context, route->port_num, index, &inbox->gid)) return EINVAL;
  if (!inbox->gid.global.subnet_prefix && !inbox->gid.global.interface_id) return ENODATA;
  pair->attributes.ah_attr = *route, pair->attributes.path_mtu = given->path_mtu;
  pair->attributes.dest_qp_num = given->dest_qp_num;
  inbox->first_packet = pair->attributes.rq_psn = given->rq_psn;
  /* If there is no such queue pair, nothing will answer. */
  pair->peer = map_inbox(given->dest_qp_num, false);
  STORE(inbox->listens_to, given->dest_qp_num);
  if (pair->peer) wake(pair->peer->card);
  return 0;
}

static int become_ready_to_send(Pair *pair, const struct ibv_qp_attr *given) {
  struct ibv_qp_attr *own = &pair->attributes;
  const struct ibv_ah_attr *route = &own->ah_attr;
  REQUIRE(given->timeout <= 31 && given->retry_cnt <= 7 && given->rnr_retry <= 7);
  own->sq_psn = given->sq_psn, own->timeout = given->timeout;
  own->retry_cnt = given->retry_cnt, own->rnr_retry = given->rnr_retry;
  journal("connect %s gid_index=%d global=%d lid=%d sl=%d tc=%d pkey=%d timeout=%d retries=%d\n",
          pair->qp.context->device->name, route->grh.sgid_index, route->is_global, route->dlid, route->sl,
          route->grh.traffic_class, own->pkey_index, own->timeout, own->retry_cnt);
  return 0;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *given, int fields) {
  Pair *pair = (Pair *)qp;
  enum ibv_qp_state state = given->qp_state;
  lock_card(card_of(pair));
  int error = card_of(pair)->is_removed ? EIO : 0;
  if (!error && state != IBV_QPS_ERR) {
    REQUIRE(state == qp->state + 1 && state <= IBV_QPS_RTS);
    REQUIRE(fields & IBV_QP_STATE && (fields & FIELDS[state]) == FIELDS[state]);
    error = state == IBV_QPS_INIT  ? become_initial(pair, given)
            : state == IBV_QPS_RTR ? become_ready_to_receive(pair, given)
                                   : become_ready_to_send(pair, given);
  }
  if (!error) qp->state = state;
  unlock_card(card_of(pair));
  kick(card_of(pair));
  return error ? errno = error : 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int, struct ibv_qp_init_attr *shape) {
  Pair *pair = (Pair *)qp;
  *attributes = pair->attributes, *shape = pair->shape;
  attributes->qp_state = qp->state, attributes->cap = shape->cap;
  return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
  Pair *pair = (Pair *)qp, **link = &card_of(pair)->pairs;
  if (qp->state == IBV_QPS_INIT) journal("unused pair\n");
  lock_card(card_of(pair));
  while (*link != pair) link = &(*link)->next;
  *link = pair->next;
  STORE(pair->inbox->listens_to, 0);
  forget_completions(pair, qp->send_cq), forget_completions(pair, qp->recv_cq);
  unlock_card(card_of(pair));
  unmap_inbox(pair->inbox), unmap_inbox(pair->peer), remove_inbox(qp->qp_num);
  return free(pair->arriving), free(pair->sends), free(pair->receives), free(pair), 0;
}
