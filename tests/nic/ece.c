/* Enhanced connection establishment, on a device whose file `ece` holds the options that it has. */
#include "nic.h"

static bool read_options(struct ibv_qp *qp, uint32_t *options) {
  char text[TEXT];
  return read_line(qp->context->device, text, "ece") && (*options = strtoul(text, NULL, 0), true);
}

int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece) {
  Pair *pair = (Pair *)qp;
  uint32_t options;
  if (!read_options(qp, &options)) return errno = EOPNOTSUPP;
  *ece = pair->ece.vendor_id ? pair->ece : (struct ibv_ece){.vendor_id = 0x15b3, .options = options};
  return 0;
}

int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece) {
  uint32_t options;
  if (!read_options(qp, &options)) return errno = EOPNOTSUPP;
  REQUIRE(qp->state < IBV_QPS_RTR);
  ((Pair *)qp)->ece = (struct ibv_ece){.vendor_id = 0x15b3, .options = ece->options & options};
  journal("ece %s options=%#x\n", qp->context->device->name, ece->options & options);
  return 0;
}
