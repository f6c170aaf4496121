/* A stand-in for libmlx5, with Data Direct alone. A device whose name starts with "mlx5" has that
 * function if its file `data_direct` holds the function's path below /sys. With a file
 * `data_direct_refuses`, the function cannot reach this GPU. */
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

enum { DATA_DIRECT = 1 };

/* The length of the first line of one of the device's files, or 0. */
static size_t read_file(struct ibv_context *context, const char *name, char line[PATH_MAX]) {
  snprintf(line, PATH_MAX, "%s/%s", context->device->ibdev_path, name);
  FILE *file = fopen(line, "re");
  if (!file) return 0;
  size_t len = fgets(line, PATH_MAX, file) ? strcspn(line, "\n") : 0;
  return fclose(file), line[len] = '\0', len;
}

bool mlx5dv_is_supported(struct ibv_device *device) { return !strncmp(device->name, "mlx5", 4); }

int mlx5dv_get_data_direct_sysfs_path(struct ibv_context *context, char *path, size_t room) {
  char line[PATH_MAX];
  if (!mlx5dv_is_supported(context->device)) return EOPNOTSUPP;
  size_t len = read_file(context, "data_direct", line);
  if (!len) return ENODEV;
  if (len >= room) return ENOSPC;
  return strcpy(path, line), 0;
}

struct ibv_mr *mlx5dv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t len, uint64_t iova, int fd, int access,
                                    int mlx5_access) {
  char line[PATH_MAX];
  if (!mlx5dv_is_supported(pd->context->device) || mlx5_access & ~DATA_DIRECT) return errno = EOPNOTSUPP, NULL;
  if (!mlx5_access) return ibv_reg_dmabuf_mr(pd, offset, len, iova, fd, access);
  if (!read_file(pd->context, "data_direct", line)) return errno = EINVAL, NULL;
  if (read_file(pd->context, "data_direct_refuses", line)) return errno = EOPNOTSUPP, NULL;
  struct ibv_mr *mr = ibv_reg_dmabuf_mr(pd, offset, len, iova, fd, access);
  FILE *journal = mr && getenv("STAND_IN_JOURNAL") ? fopen(getenv("STAND_IN_JOURNAL"), "ae") : NULL;
  if (journal) fprintf(journal, "data direct %s address=%#" PRIx64 "\n", pd->context->device->name, iova), fclose(journal);
  return mr;
}
