/* What a described sysfs says of its devices. */
#include "nic.h"

#include <arpa/inet.h>
#include <dirent.h>
#include <fcntl.h>
#include <stdarg.h>
#include <unistd.h>

#undef ibv_query_port

/* The card's thread calls this, so it takes no lock of the C library. */
bool read_line(struct ibv_device *device, char text[TEXT], const char *name, ...) {
  char path[512];
  int start = snprintf(path, sizeof path, "%s/", device->ibdev_path);
  va_list arguments;
  va_start(arguments, name);
  vsnprintf(path + start, sizeof path - start, name, arguments);
  va_end(arguments);
  int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  ssize_t len = read(file, text, TEXT - 1);
  close(file);
  text[len > 0 ? len : 0] = '\0';
  text[strcspn(text, "\n")] = '\0';
  return len > 0;
}

static int is_visible(const struct dirent *entry) { return entry->d_name[0] != '.'; }

struct ibv_device **ibv_get_device_list(int *count) {
  const char *folder = getenv("STAND_IN_SYSFS") ?: "/sys/class/infiniband";
  struct dirent **entries = NULL;
  char text[TEXT];
  int found = scandir(folder, &entries, is_visible, alphasort), listed = 0;
  struct ibv_device **list = calloc(found > 0 ? found + 1 : 1, sizeof *list);
  for (int index = 0; index < found; free(entries[index++])) {
    struct ibv_device *device = calloc(1, sizeof *device);
    snprintf(device->name, sizeof device->name, "%.60s", entries[index]->d_name);
    snprintf(device->ibdev_path, sizeof device->ibdev_path, "%.190s/%.60s", folder, entries[index]->d_name);
    if (read_line(device, text, "removed")) free(device);
    else list[listed++] = device;
  }
  if (count) *count = listed;
  return free(entries), list;
}

/* Open devices outlive their list. */
void ibv_free_device_list(struct ibv_device **list) { free(list); }
const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }
int ibv_fork_init(void) { return 0; }

/* The kernel writes it in four groups, as in b83f:d203:00a1:b2c4. */
static __be64 read_guid(struct ibv_device *device, const char *name) {
  char text[TEXT], digits[TEXT] = "", *end = digits;
  if (!read_line(device, text, "%s", name)) return 0;
  for (char *at = text; *at; at++)
    if (*at != ':') *end++ = *at;
  return htobe64(strtoull(digits, NULL, 16));
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attributes) {
  char text[TEXT];
  *attributes = (struct ibv_device_attr){
      .node_guid = read_guid(context->device, "node_guid"),
      .sys_image_guid = read_guid(context->device, "sys_image_guid"),
      .vendor_id = read_line(context->device, text, "device/vendor") ? strtoul(text, NULL, 16) : 0,
      .max_mr_size = UINT64_MAX, .max_mr = MAX_REGIONS, .max_qp = 1 << 16, .max_qp_wr = 1 << 15, .max_sge = 1,
      .max_cqe = 1 << 22, .max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16,
      .phys_port_cnt = ((Card *)context)->port_count};
  return 0;
}

static bool is_ethernet(struct ibv_context *context, int port) {
  char layer[TEXT];
  REQUIRE(read_line(context->device, layer, "ports/%d/link_layer", port));
  return *layer == 'E';
}

uint16_t lid_of(struct ibv_context *context, int port) {
  char text[TEXT];
  if (read_line(context->device, text, "ports/%d/lid", port)) return strtoul(text, NULL, 0);
  return is_ethernet(context, port) ? 0 : 40 + port;
}

static int table_len(struct ibv_device *device, int port, const char *table) {
  char text[TEXT];
  int len = 0;
  while (read_line(device, text, "ports/%d/%s/%d", port, table, len)) len++;
  return len;
}

/* Says the rate as the fastest lanes that do not exceed it: four of them, or one if that is exact. */
static void describe_rate(double gigabits, struct ibv_port_attr *attributes) {
  static const double LANES[] = {2.5, 5, 10, 10, 14, 25, 50, 100};
  attributes->active_speed = 1, attributes->active_width = 2;
  for (unsigned bit = 0; bit < sizeof LANES / sizeof *LANES; bit++) {
    if (4 * LANES[bit] <= gigabits) attributes->active_speed = 1 << bit, attributes->active_width = 2;
    if (4 * LANES[bit] == gigabits) return;
    if (LANES[bit] == gigabits) attributes->active_speed = 1 << bit, attributes->active_width = 1;
  }
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *old) {
  struct ibv_port_attr *attributes = (struct ibv_port_attr *)old;
  char text[TEXT];
  if (((Card *)context)->is_removed) return errno = EIO;
  REQUIRE(read_line(context->device, text, "ports/%d/state", port));
  attributes->state = atoi(text);
  attributes->max_mtu = attributes->active_mtu = IBV_MTU_4096;
  attributes->max_msg_sz = 1u << 30;
  attributes->link_layer = is_ethernet(context, port) ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND;
  attributes->lid = lid_of(context, port);
  attributes->gid_tbl_len = table_len(context->device, port, "gids");
  attributes->pkey_tbl_len = table_len(context->device, port, "pkeys") ?: 1;
  if (read_line(context->device, text, "ports/%d/rate", port)) describe_rate(atof(text), attributes);
  return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
  char text[TEXT];
  bool found = read_line(context->device, text, "ports/%d/gids/%d", port, index);
  return found && inet_pton(AF_INET6, text, gid) ? 0 : (errno = EINVAL, -1);
}

/* A port with no table is a full member of the default partition. */
int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *key) {
  char text[TEXT] = "0xffff";
  if (!read_line(context->device, text, "ports/%d/pkeys/%d", port, index) && index) return errno = EINVAL, -1;
  return *key = htobe16(strtoul(text, NULL, 16)), 0;
}
