//! Hardware that Soft-RoCE cannot imitate, described to the software NIC.

use crate::assert_says;
use crate::stand_in::{Host, Run};
use std::fs;

pub fn device_names(output: &str) -> String {
    let names = output.lines().filter_map(|line| line.strip_prefix("device ")?.split(' ').next());
    names.collect::<Vec<_>>().join(" ")
}

fn four_ports() -> Host {
    let host = Host::bare().infiniband("mlx4_0", 1).infiniband("mlx4_0", 2);
    host.infiniband("mlx5_1", 1).infiniband("mlx5_11", 1)
}

/// Puts `card` below the sysfs directory `parent`.
fn plug(host: &Host, card: &str, parent: &str) {
    let parent = host.folder.join("pci0000:00").join(parent);
    fs::create_dir_all(&parent).unwrap();
    std::os::unix::fs::symlink(parent, host.folder.join("sys").join(card).join("device")).unwrap();
}

#[test]
fn cards_are_numbered_by_pci_address_as_in_nccl() {
    let cards = ["a_virtual", "mlx5_0", "mlx5_1", "mlx5_2", "mlx5_3", "mlx5_bond_0"];
    let host = cards.iter().fold(Host::bare(), |host, card| host.infiniband(card, 1));
    plug(&host, "mlx5_0", "0000:00:01.0/10000:01:00.0");
    plug(&host, "mlx5_1", "0000:00:02.0/e000:01:00.0");
    plug(&host, "mlx5_2", "0000:00:03.0/0000:9a:00.1");
    plug(&host, "mlx5_3", "0000:00:03.0/0000:9a:00.1/mlx5_core.sf.2");
    plug(&host, "mlx5_bond_0", "0000:00:04.0/0000:9a:00.0");
    let sorted = device_names(&host.run("devices", &[]));
    assert_eq!(sorted, "mlx5_3 mlx5_bond_0 mlx5_2 mlx5_1 mlx5_0 a_virtual");
    let listed = device_names(&host.run("devices", &[("NCCL_IB_DEVICE_PCI_ORDER", "0")]));
    assert_eq!(listed, cards.join(" "));
}

#[test]
fn a_device_has_nccl_s_name_only_with_nccl_s_index() {
    // NCCL counts `c`, which has no address, and not `a`, which is down.
    let host = Host::bare().infiniband("a", 1).file("a/ports/1/state", "1: DOWN");
    let host = host.infiniband("b", 1).roce("c", 2, &[]).infiniband("d", 1);
    let output = host.run("devices", &[]);
    assert_eq!(device_names(&output), "b d-weft");
    assert_says(&output, &["it is device 1 here and 2 to NCCL's GIN and RMA"]);
    assert_eq!(device_names(&host.run("devices", &[("NCCL_IB_HCA", "^c")])), "b d");
}

#[test]
fn card_lists_follow_nccl() {
    let host = four_ports();
    for (list, expected) in [
        ("", "mlx4_0:1 mlx4_0:2 mlx5_1 mlx5_11"),
        ("mlx5_1", "mlx5_1 mlx5_11"),
        ("=mlx5_1", "mlx5_1"),
        ("^=mlx5_1", "mlx4_0:1 mlx4_0:2 mlx5_11"),
        ("=mlx5_11, mlx4_0:2,", "mlx4_0:2 mlx5_11-weft"),
        ("mlx4_0:1:0:1", "mlx4_0:1"),
        ("^mlx", "lo"),
    ] {
        assert_eq!(
            device_names(&host.run("devices", &[("NCCL_IB_HCA", list)])),
            expected,
            "{list}"
        );
    }
}

#[test]
fn an_entry_that_matches_nothing_is_reported() {
    let host = four_ports();
    let some = host.run("devices", &[("NCCL_IB_HCA", "=mlx5_1,mlx5_7")]);
    assert_says(&some, &["WARN", "mlx5_7 matches no port", "not using mlx5_11 port 1"]);
    let none = host.run("devices", &[("NCCL_IB_HCA", "mlx5_7")]);
    assert_says(&none, &["NCCL_IB_HCA=mlx5_7 allows none of mlx4_0:1, ", "init failed"]);
}

#[test]
fn auto_falls_back_to_tcp_and_verbs_by_name_never_does() {
    let down = Host::with_one_card().file("mlx5_0/ports/1/state", "1: DOWN");
    for (host, disable, reason) in [
        (down, "0", "mlx5_0 port 1: it is down"),
        (Host::bare(), "0", "finds no RDMA device"),
        (Host::with_one_card(), "1", "NCCL_IB_DISABLE=1"),
    ] {
        let automatic = host.run("devices", &[("NCCL_IB_DISABLE", disable)]);
        assert_says(&automatic, &["not using verbs", reason, "device lo "]);
        let named = [("NCCL_IB_DISABLE", disable), ("WEFT_TRANSPORT", "verbs")];
        assert_says(&host.run("devices", &named), &["WARN", reason, "init failed"]);
    }
}

#[test]
fn properties_are_the_card_s() {
    let host = four_ports().file("mlx4_0/sys_image_guid", "b83fd20300a1b2c4");
    let host = host.file("mlx4_0/ports/2/rate", "2.5 Gb/sec (1X SDR)");
    let function = host.folder.canonicalize().unwrap().join("pci0000:16/0000:17:00.1");
    fs::create_dir_all(&function).unwrap();
    std::os::unix::fs::symlink(&function, host.folder.join("sys/mlx4_0/device")).unwrap();
    let pci = function.display();
    let expected = [
        format!("mlx4_0:1 speed=400000 port=1 guid=b83fd20300a1b2c4 memory=1 pci={pci}\n"),
        format!("mlx4_0:2 speed=2500 port=2 guid=b83fd20300a1b2c4 memory=1 pci={pci}\n"),
    ];
    assert_says(&host.run("devices", &[]), &[&expected[0], &expected[1]]);
}

#[test]
fn the_functions_of_one_card_are_told_apart_by_their_port_numbers() {
    let host = four_ports().file("mlx5_1/sys_image_guid", "b83fd20300a1b2c4");
    let output = host.file("mlx5_11/sys_image_guid", "b83fd20300a1b2c4").run("devices", &[]);
    let [first, second] = [1, 2].map(|port| format!("port={port} guid=b83fd20300a1b2c4"));
    assert_says(&output, &[&first, &second]);
}

#[test]
fn each_bonded_link_takes_an_odd_number_of_queue_pairs() {
    let unused =
        |card| Host::bare().infiniband(card, 1).run("across", &[]).matches("unused pair").count();
    assert_eq!(unused("mlx5_bond_0"), unused("mlx5_0") + 1);
}

#[test]
fn each_port_gets_its_own_routable_gid() {
    let one_rail = [("WEFT_RAILS", "1")];
    let pods = Host::bare().roce("a", 4, &["fe80::1", "::ffff:10.0.0.1"]);
    let pods = pods.roce("b", 0, &["fe80::2", "::ffff:10.0.0.2"]);
    assert_says(&pods.run("across", &one_rail), &["a gid_index=7 global=1", "b gid_index=3"]);
    let forced = pods.run("devices", &[("NCCL_IB_GID_INDEX", "3")]);
    assert_says(
        &forced,
        &["NCCL_IB_GID_INDEX=3 is an empty slot", "7 (RoCE v2 GID ::ffff:10.0.0.1)"],
    );

    let ipv6 =
        Host::bare().roce("a", 0, &["fe80::1", "fd00::1"]).roce("b", 2, &["fe80::2", "fd00::2"]);
    assert_says(&ipv6.run("across", &one_rail), &["a gid_index=3", "b gid_index=5"]);
}

#[test]
fn the_traffic_class_and_nccl_s_settings_reach_the_queue_pairs() {
    let host = Host::with_one_card();
    let defaults = host.run("across", &[]);
    assert_eq!(
        defaults.matches("global=0 lid=41 sl=8 tc=104 pkey=0 timeout=20 retries=7").count(),
        4
    );
    assert_says(&defaults, &["length=4194304 access=0x100003"]);

    let settings = [
        ("NCCL_IB_SL", "3"),
        ("NCCL_IB_TC", "106"),
        ("NCCL_IB_FIFO_TC", "192"),
        ("NCCL_IB_PKEY", "1"),
        ("NCCL_IB_TIMEOUT", "22"),
        ("NCCL_IB_RETRY_CNT", "5"),
        ("NCCL_IB_QPS_PER_CONNECTION", "3"),
        ("NCCL_IB_SPLIT_DATA_ON_QPS", "1"),
        ("NCCL_IB_PCI_RELAXED_ORDERING", "0"),
    ];
    let tuned = host.run("across", &settings);
    assert_eq!(tuned.matches("sl=3 tc=106 pkey=1 timeout=22 retries=5").count(), 6);
    assert_eq!(tuned.matches("sl=3 tc=192").count(), 2);
    assert_says(&tuned, &["length=4194304 access=0x3\n"]);
}

#[test]
fn a_card_with_little_or_no_inline_space_still_works() {
    for (limit, used) in [("100", " 96 bytes inline"), ("0", " 0 bytes inline")] {
        assert_says(&Host::with_one_card().run("across", &[("STAND_IN_INLINE", limit)]), &[used]);
    }
}

#[test]
fn a_card_that_silently_grants_less_inline_space_gets_no_more() {
    let clamping = [("STAND_IN_INLINE", "32"), ("STAND_IN_INLINE_CLAMP", "1")];
    assert_says(&Host::with_one_card().run("across", &clamping), &[" 32 bytes inline"]);
}

#[test]
fn nothing_goes_inline_on_a_card_that_ignores_the_flag() {
    let mana = Host::bare().roce("mana_0", 0, &["::ffff:10.0.0.1"]);
    let output = mana.file("mana_0/device/vendor", "0x1414").run("across", &[]);
    assert_says(&output, &[" 0 bytes inline"]);
}

#[test]
fn a_list_that_nccl_reads_otherwise_gives_no_device_its_name_with_another_index() {
    let host = ["a", "b", "c"].iter().fold(Host::bare(), |host, card| host.infiniband(card, 1));
    // To NCCL, a space or a quote is part of a name.
    for (list, expected) in [
        ("a, b", "a b"),
        ("b, a,c", "a b-weft c-weft"),
        ("^a, b", "c-weft"),
        ("\"a,c,b\"", "a b c-weft"),
        ("^=a", "b c"),
    ] {
        let output = host.run("devices", &[("NCCL_IB_HCA", list)]);
        assert_eq!(device_names(&output), expected, "{list}");
    }
}
