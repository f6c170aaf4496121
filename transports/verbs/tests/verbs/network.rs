//! The settings that fit Weft to a site's network: partitions, routers, planes and time-outs.

use crate::assert_says;
use crate::stand_in::{Host, Run};

/// `across` then joins card `a` to card `b`, and no other pair.
const ONE_RAIL: (&str, &str) = ("WEFT_RAILS", "1");

fn two_cards() -> Host {
    Host::bare().infiniband("a", 1).infiniband("b", 1)
}

fn with_keys(host: Host, card: &str, keys: &[&str]) -> Host {
    let slots = keys.iter().enumerate();
    slots.fold(host, |host, (index, key)| host.file(&format!("{card}/ports/1/pkeys/{index}"), key))
}

/// Both queue pairs of `card` were connected with `attributes`.
#[track_caller]
fn assert_connected(output: &str, card: &str, attributes: &str) {
    let start = format!("connect {card} ");
    let pairs: Vec<_> = output.lines().filter(|line| line.starts_with(&start)).collect();
    assert!(pairs.len() == 2 && pairs.iter().all(|pair| pair.contains(attributes)), "{output}");
}

#[test]
fn a_partition_key_is_looked_up_in_each_port_s_table() {
    let host = with_keys(two_cards(), "a", &["0x7fff", "0x0600", "0x0000", "0x8600"]);
    let host = with_keys(host, "b", &["0x7fff", "0x8601", "0x0600"]);
    for key in ["0x8600", "1536"] {
        let settings = [ONE_RAIL, ("NCCL_IB_PKEY_VALUE", key), ("NCCL_IB_PKEY", "1")];
        let output = host.run("across", &settings);
        assert_connected(&output, "a", "pkey=3 ");
        assert_connected(&output, "b", "pkey=2 ");
    }
    let absent = host.run("devices", &[("NCCL_IB_PKEY_VALUE", "0x8000")]);
    let reason =
        "NCCL_IB_PKEY_VALUE=0x8000 is not among its partition keys [0x7fff, 0x8601, 0x0600]";
    assert_says(&absent, &[reason, "init failed"]);
}

#[test]
fn a_floating_lid_is_used_only_to_cross_a_router() {
    let host = two_cards().file("a/ports/1/gids/1", "fec0:0:c001:1::a");
    let host = host.file("b/ports/1/gids/1", "fec0:0:c002:2::b");
    let routed = host.run("across", &[ONE_RAIL]);
    assert_connected(&routed, "a", &format!("gid_index=1 global=1 lid={} ", 0xc002));
    assert_connected(&routed, "b", &format!("gid_index=1 global=1 lid={} ", 0xc001));

    // Another switch of the same subnet.
    let host = host.file("b/ports/1/gids/1", "fec0:0:c002:1::b");
    assert_connected(&host.run("across", &[ONE_RAIL]), "a", "global=0 lid=41 ");

    // A slot with no floating LID, or with no GUID, is passed over.
    let host = host.file("a/ports/1/gids/2", "fec0:0:0:1::a");
    let host = host.file("b/ports/1/gids/2", "fec0:0:c002:1::");
    let output = host.run("across", &[ONE_RAIL, ("NCCL_IB_ROUTABLE_FLID_GID_INDEX", "2")]);
    for card in ["a", "b"] {
        assert_connected(&output, card, "gid_index=0 global=0 lid=41 ");
    }
}

#[test]
fn rails_and_planes_go_from_the_card_list_to_nccl() {
    let host = two_cards().infiniband("c", 1).infiniband("d", 1);
    let output = host.run("devices", &[("NCCL_IB_HCA", "a:1:0:3,b::2,c:::1,d,a::9:9")]);
    let expected =
        ["a: rail=0 plane=3", "b: rail=2 plane=-1", "c: rail=-1 plane=1", "d: rail=-1 plane=-1"];
    assert_says(&output, &expected);
    for list in ["a::x", "a::0:16384"] {
        let refused = host.run("devices", &[("NCCL_IB_HCA", list)]);
        assert_says(&refused, &[&format!("NCCL_IB_HCA={list} is not valid"), "init failed"]);
    }
}

#[test]
fn a_raised_timeout_lengthens_weft_s_own_and_says_so() {
    let host = Host::with_one_card();
    let raised = host.run("devices", &[("NCCL_IB_TIMEOUT", "22")]);
    assert_says(&raised, &["a link may be silent for 4s", "WEFT_TIMEOUT is at least 138s"]);
    assert!(!host.run("devices", &[]).contains("may be silent"));
}

#[test]
fn both_ends_use_the_ece_options_that_both_have() {
    let host = two_cards().file("a/ece", "0x30000003").file("b/ece", "0x30000006");
    let output = host.run("across", &[ONE_RAIL, ("NCCL_IB_QPS_PER_CONNECTION", "2")]);
    for card in ["a", "b"] {
        let agreed = format!("ece {card} options=0x30000002\n");
        assert_eq!(output.matches(&agreed).count(), 3, "{output}");
    }
}

#[test]
fn a_link_opens_with_no_ece_unless_both_ends_can_agree() {
    let only = |card: &str| two_cards().file(&format!("{card}/ece"), "0x3");
    let both = || only("a").file("b/ece", "0x3");
    for (host, enable) in [
        (both(), "0"),
        (only("a"), "1"),
        (only("b"), "1"),
        (only("a").file("b/ece", "none"), "1"),
        (both().file("b/device/vendor", "0x14e4"), "1"),
    ] {
        let output = host.run("across", &[ONE_RAIL, ("NCCL_IB_ECE_ENABLE", enable)]);
        assert!(!output.lines().any(|line| line.starts_with("ece ")), "{output}");
    }
}
