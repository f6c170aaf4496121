/* Enhanced connection establishment, as mlx5 has it, on a device whose file `ece` holds the options
 * that it has. With the word "none" there it acts like old firmware, which answers only queries. */
#include "nic.h"

static bool read_ece(struct ibv_qp *qp, struct ibv_ece *own, bool *can_set) {
  char text[TEXT];
  *own = (struct ibv_ece){.vendor_id = 0x15b3};
  if (read_line(qp->context->device, text, "device/vendor")) own->vendor_id = strtoul(text, NULL, 16);
  if (!read_line(qp->context->device, text, "ece")) return false;
  return own->options = strtoul(text, NULL, 0), *can_set = strcmp(text, "none"), true;
}

int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece) {
  Pair *pair = (Pair *)qp;
  bool can_set;
  if (!read_ece(qp, ece, &can_set)) return errno = EOPNOTSUPP;
  /* What it keeps of the options that were set is known only once it is connected. */
  if (pair->ece.vendor_id) ece->options = qp->state >= IBV_QPS_RTR ? pair->ece.options : 0;
  return 0;
}

int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece) {
  struct ibv_ece own;
  bool can_set;
  if (!ece->vendor_id || !read_ece(qp, &own, &can_set)) return errno = EOPNOTSUPP;
  if (ece->comp_mask || ece->vendor_id != own.vendor_id) return errno = EINVAL;
  if (!can_set) return errno = EOPNOTSUPP;
  REQUIRE(qp->state < IBV_QPS_RTR);
  own.options &= ece->options;
  ((Pair *)qp)->ece = own;
  journal("ece %s options=%#x\n", qp->context->device->name, own.options);
  return 0;
}
