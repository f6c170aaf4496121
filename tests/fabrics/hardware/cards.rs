//! Which cards become devices, in what order, and what NCCL is told about each.

use super::{pretend, with_stand_ins, with_stand_ins_under};
use crate::{LIBFABRIC, UCX, open};
use std::collections::BTreeSet;
use std::process::Command;
use weft_core::Device;
use weft_testing::hosts::Host;
use weft_testing::traffic::{Place, Traffic};

/// Neither their names nor their lines are in PCI order.
const THREE_EFAS: (&str, &str) = (
    "STAND_IN_CARDS",
    "# provider domain PCI Gbit/s address model
     efa efa_0-rdm 0000:a0:1b.0 100 EFA-fe80::1 0xefa0
     efa efa_1-rdm 0001:10:00.0 200 EFA-fe80::2 0xefa2
     efa efa_2-rdm 0000:20:1b.0 100 EFA-fe80::3 0xefa1",
);
/// Gives a test its own host name and mounts.
const OWN_HOST: &[&str] = &["unshare", "--map-root-user", "--uts", "--mount"];

fn devices(settings: &[(&str, &str)]) -> Vec<Device> {
    open(settings).0.unwrap().devices()
}

fn names(devices: &[Device]) -> Vec<&str> {
    devices.iter().map(|device| &*device.name).collect()
}

#[test]
fn libfabric_numbers_cards_in_pci_order_with_their_speed_and_latency() {
    with_stand_ins(&[LIBFABRIC, THREE_EFAS], || {
        pretend("");
        let transport = open(&[]).0.unwrap();
        let devices = transport.devices();
        assert_eq!(names(&devices), ["efa_2-rdm", "efa_0-rdm", "efa_1-rdm"]);
        let figures: Vec<_> = devices.iter().map(|it| (it.speed_mbps, it.latency_us)).collect();
        assert_eq!(figures, [(100_000, 75.0), (100_000, 75.0), (200_000, 35.0)]);
        let host = Host::current();
        let [from, to] = [0, 2].map(|device| Place(&host, &*transport, device));
        Traffic::new(from, to, &[8, 100_000]).unwrap().deliver(4).unwrap();
    });
}

#[test]
fn ucx_numbers_cards_in_pci_order() {
    // UCX itself needs the interfaces' class.
    const SYSFS: &str = "
        loopback=$(realpath /sys/class/net/lo)
        mount -t tmpfs none /sys/class && cd /sys/class
        mkdir -p net infiniband/mlx5_0 infiniband/mlx5_1 pci/0000:c0:00.0 pci/0000:1a:00.0
        ln -s $loopback net/lo
        ln -s ../../pci/0000:c0:00.0 infiniband/mlx5_0/device
        ln -s ../../pci/0000:1a:00.0 infiniband/mlx5_1/device";
    with_stand_ins_under(OWN_HOST, UCX, || {
        crate::succeed(Command::new("sh").args(["-ec", SYSFS]));
        pretend("rdma two-cards");
        assert_eq!(names(&devices(&[])), ["mlx5_1:1", "mlx5_0:1"]);
    });
}

#[test]
fn ucx_does_not_take_a_gpus_view_of_a_card_for_another_card() {
    with_stand_ins(UCX, || {
        pretend("rdma gda");
        assert_eq!(names(&devices(&[])), ["mlx5_0:1"]);
    });
}

#[test]
fn guids_differ_between_cards_and_hosts_and_are_stable_on_one() {
    with_stand_ins_under(OWN_HOST, &[THREE_EFAS, UCX[1]], || {
        pretend("rdma two-cards");
        for (transport, cards) in [("libfabric", 3), ("ucx", 2), ("tcp", 1)] {
            let guids_on = |host: &str| -> Vec<u64> {
                // SAFETY: the pointer and the length describe the name.
                assert_eq!(unsafe { libc::sethostname(host.as_ptr().cast(), host.len()) }, 0);
                devices(&[("WEFT_TRANSPORT", transport)]).iter().map(|it| it.guid).collect()
            };
            let (first, second) = (guids_on("node-1"), guids_on("node-2"));
            let distinct: BTreeSet<_> = first.iter().chain(&second).collect();
            assert_eq!(distinct.len(), 2 * cards, "{transport}: {first:x?} and {second:x?}");
            assert_eq!(guids_on("node-1"), first, "{transport}");
        }
    });
}
