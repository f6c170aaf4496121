// Turns the lines of STAND_IN_CARDS into offers. The top of fabric.c has their format.
#include <rdma/fabric.h>

enum { MAX_CARDS = 64, NAME_BYTES = 64 };

struct card {
  struct fid_nic nic;
  struct fi_device_attr device;
  struct fi_bus_attr bus;
  struct fi_link_attr link;
  char provider[NAME_BYTES], domain[NAME_BYTES], address[NAME_BYTES], device_id[NAME_BYTES];
};

// The library copies and frees an offer's card through these. A card is static, so they share it.
static int keep_card(struct fid *nic) { return 0; }
static int share_card(struct fid *nic, int command, void *copy) {
  return command == FI_DUP ? (*(struct fid **)copy = nic, 0) : -FI_ENOSYS;
}
static struct fi_ops card_ops = {.size = sizeof card_ops, .close = keep_card, .control = share_card};

static void read_card(const char *line, struct card *card) {
  struct fi_pci_attr *pci = &card->bus.attr.pci;
  size_t gigabits;
  card->device_id[0] = 0;
  if (sscanf(line, "%63s %63s %hx:%hhx:%hhx.%hhx %zu %63s %63s", card->provider, card->domain,
             &pci->domain_id, &pci->bus_id, &pci->device_id, &pci->function_id, &gigabits,
             card->address, card->device_id) < 8) {
    fprintf(stderr, "STAND_IN_CARDS: cannot read '%s'\n", line);
    abort();
  }
  card->bus.bus_type = FI_BUS_PCI;
  card->device = (struct fi_device_attr){.name = card->domain, .device_id = card->device_id};
  card->link = (struct fi_link_attr){card->address, .speed = gigabits * 1000000000, .state = FI_LINK_UP};
  card->nic = (struct fid_nic){{FI_CLASS_NIC, .ops = &card_ops}, &card->device, &card->bus, &card->link};
}

// One copy of `loopback` for each card, in the order of the lines.
static struct fi_info *offers_of_cards(const char *text, const struct fi_info *loopback) {
  static struct card cards[MAX_CARDS];
  struct fi_info *first = NULL, **next = &first;
  char *lines = strdup(text), *rest = lines;
  struct card *card = cards;
  for (char *line; (line = strsep(&rest, "\n"));) {
    line += strspn(line, " \t\r");
    if (!*line || *line == '#') continue;
    if (card == cards + MAX_CARDS) abort();
    read_card(line, card);
    struct fi_info *info = *next = fi_dupinfo(loopback);
    rename_to(&info->fabric_attr->prov_name, card->provider);
    rename_to(&info->domain_attr->name, card->domain);
    info->nic = &card++->nic;
    next = &info->next;
  }
  free(lines);
  return first;
}
