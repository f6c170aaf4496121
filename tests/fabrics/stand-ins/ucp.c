// The system's UCX over loopback, dressed as another. Its traits:
//   old   version 1.12.1                      rdma         its device is a port of mlx5_0
//   cuda  a build that knows CUDA memory      peer-memory  that card registers GPU memory
//   two-cards  mlx5_1 is listed too           gda          mlx5_0 is listed again for a GPU
//   dmabuf     that card takes a dma-buf      exports      UCX can make one of GPU memory
//   refuses-gpu  no GPU memory can be mapped  holds-writes  see held.h
#include "stand_in.h"

#include <dlfcn.h>
#include <ucp/api/ucp.h>
#include <uct/api/uct.h>

#include "held.h"

// From later headers.
#define MD_FLAG_REG_DMABUF UCS_BIT(10)

// The memory domain of mlx5_0, in the set with which a packed key begins.
#define CARD_DOMAIN UCS_BIT(9)

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static char card;

void ucp_get_version(unsigned *major, unsigned *minor, unsigned *patch) {
  *major = 1, *minor = is("old") ? 12 : 13, *patch = 1;
}

ucs_status_t ucp_context_query(ucp_context_h context, ucp_context_attr_t *attr) {
  ucs_status_t status = REAL(ucp_context_query)(context, attr);
  if (is("cuda")) attr->memory_types |= UCS_BIT(UCS_MEMORY_TYPE_CUDA);
  return status;
}

void ucp_context_print_info(ucp_context_h context, FILE *stream) {
  REAL(ucp_context_print_info)(context, stream);
  if (is("rdma")) fputs("#      resource 9  :  md 9  dev 9  flags -- rc_verbs/mlx5_0:1\n", stream);
  if (is("two-cards")) fputs("#      resource 10 :  md 10 dev 10 flags -- rc_verbs/mlx5_1:1\n", stream);
  if (is("gda")) fputs("#      resource 11 :  md 9  dev 11 flags -- rc_gda/cuda0-mlx5_0:1\n", stream);
}

ucs_status_t ucp_config_modify(ucp_config_t *config, const char *name, const char *value) {
  RECORD("%s=%s\n", name, value);
  return REAL(ucp_config_modify)(config, name, strcmp(value, "mlx5_0:1") ? value : "lo");
}

ucs_status_t uct_md_open(uct_component_h component, const char *name, const uct_md_config_t *config,
                         uct_md_h *md) {
  if (strcmp(name, "mlx5_0")) return REAL(uct_md_open)(component, name, config, md);
  return *md = (uct_md_h)&card, UCS_OK;
}

ucs_status_t uct_md_query(uct_md_h md, uct_md_attr_t *attr) {
  if (md != (uct_md_h)&card) return REAL(uct_md_query)(md, attr);
  attr->cap.reg_mem_types = UCS_BIT(is("peer-memory") ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST);
  attr->cap.flags = is("dmabuf") ? MD_FLAG_REG_DMABUF : 0;
  return UCS_OK;
}

void uct_md_close(uct_md_h md) {
  if (md != (uct_md_h)&card) REAL(uct_md_close)(md);
}

ucs_status_t ucp_rkey_pack(ucp_context_h context, ucp_mem_h memh, void **key, size_t *len) {
  ucs_status_t status = REAL(ucp_rkey_pack)(context, memh, key, len);
  if (status == UCS_OK && is("exports")) *(uint64_t *)*key |= CARD_DOMAIN;
  return status;
}

ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h ep, const void *key, ucp_rkey_h *unpacked) {
  if (is("exports")) *(uint64_t *)key &= ~CARD_DOMAIN;
  return REAL(ucp_ep_rkey_unpack)(ep, key, unpacked);
}

ucs_status_t ucp_mem_map(ucp_context_h context, const ucp_mem_map_params_t *asked, ucp_mem_h *memh) {
  ucp_mem_map_params_t plain = *asked;
  if (asked->field_mask & UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE && asked->memory_type == UCS_MEMORY_TYPE_CUDA) {
    if (is("refuses-gpu")) return UCS_ERR_NO_MEMORY;
    RECORD("mapped gpu at %p len %zu\n", asked->address, asked->length);
    if (is("holds-writes")) hold(asked->address, asked->length, "");
  }
  plain.memory_type = UCS_MEMORY_TYPE_HOST;
  return REAL(ucp_mem_map)(context, &plain, memh);
}

static ucp_request_param_t undressed(const char *call, size_t len, const ucp_request_param_t *asked) {
  ucp_request_param_t plain = *asked;
  int mapped = asked->op_attr_mask & UCP_OP_ATTR_FIELD_MEMH && asked->memh;
  if (asked->op_attr_mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE && asked->memory_type == UCS_MEMORY_TYPE_CUDA)
    RECORD("gpu %s of %zu, %s\n", call, len, mapped ? "mapped" : "unmapped");
  plain.memory_type = UCS_MEMORY_TYPE_HOST;
  return plain;
}

ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t len, ucp_tag_t tag,
                                  const ucp_request_param_t *asked) {
  ucp_request_param_t plain = undressed("send", len, asked);
  return REAL(ucp_tag_send_nbx)(ep, buffer, len, tag, &plain);
}

ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h worker, void *buffer, size_t len, ucp_tag_t tag,
                                  ucp_tag_t mask, const ucp_request_param_t *asked) {
  ucp_request_param_t plain = undressed("receive", len, asked);
  if (holder_of(buffer)) plain.op_attr_mask &= ~UCP_OP_ATTR_FIELD_MEMH;
  return REAL(ucp_tag_recv_nbx)(worker, diverted(buffer), len, tag, mask, &plain);
}

ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep, void *buffer, size_t len, uint64_t address, ucp_rkey_h key,
                             const ucp_request_param_t *asked) {
  release(holder_of((void *)address));
  return REAL(ucp_get_nbx)(ep, buffer, len, address, key, asked);
}
