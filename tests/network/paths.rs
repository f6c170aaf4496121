//! Choosing interfaces, and using the ones that were chosen.

use crate::relay::Relay;
use crate::{MIXED, Node, WORKERS};
use weft_core::fabric::Fabric;
use weft_core::{Env, Report, Verdict};
use weft_tcp::Tcp;
use weft_testing::hosts::{Host, isolated};
use weft_testing::traffic::Traffic;

/// A bridge with a carrier and the same address on every host, as container runtimes make.
fn add_bridge(host: &Host, name: &str, address: &str) {
    host.sh(&format!(
        "ip link add {name} up type bridge; ip address add {address} dev {name}
         ip link add {name}-p up master {name} type veth peer name {name}-q; ip link set {name}-q up"
    ));
    host.await_running(name);
}

#[test]
fn container_interfaces_lose_to_a_real_one_and_the_log_says_why() {
    isolated(|| {
        let hosts = [Host::alone(), Host::alone()];
        for host in &hosts {
            add_bridge(host, "docker0", "172.17.0.1/16");
            add_bridge(host, "br-1a2b", "172.18.0.1/16");
        }
        hosts[0].cable("veth7", "", &hosts[1], "");
        hosts[0].cable("eth0", "10.77.0.1/24", &hosts[1], "10.77.0.2/24");
        let [a, b] = hosts.map(|host| Node::open(&host, &[]));
        assert_eq!(a.device_names(), ["eth0"]);
        for (name, why) in [
            ("docker0", "container"),
            ("br-1a2b", "container"),
            ("veth7", "link-local"),
            ("lo", "loopback"),
        ] {
            let finding =
                a.report.findings().iter().find(|finding| finding.subject == name).unwrap();
            assert!(
                finding.verdict == Verdict::Skipped && finding.reason.contains(why),
                "{finding}"
            );
        }
        a.traffic_to(&b, MIXED).deliver(16).unwrap();
    });
}

#[test]
fn an_address_that_leads_to_the_wrong_host_gives_way_to_the_next() {
    isolated(|| {
        let hosts = [Host::alone(), Host::alone()];
        hosts.iter().for_each(|host| add_bridge(host, "unknown0", "172.17.0.1/16"));
        hosts[0].cable("eth0", "10.77.0.1/24", &hosts[1], "10.77.0.2/24");
        // With one port allowed, the caller's own listener answers at the peer's first address.
        let [a, b] = hosts.map(|host| Node::open(&host, &[("WEFT_TCP_PORTS", "41000")]));
        assert_eq!(a.device_names(), ["unknown0", "eth0"]);
        a.traffic_to(&b, MIXED).deliver(16).unwrap();
    });
}

#[test]
fn a_fallback_does_not_depend_on_infiniband_alone() {
    isolated(|| {
        let (host, other) = (Host::alone(), Host::alone());
        host.cable("ib0", "10.77.0.1/24", &other, "");
        host.cable("eth0", "10.77.1.1/24", &other, "");
        assert_eq!(Node::open(&host, &[]).device_names(), ["ib0"]);
        let fallback = Tcp::open_as_fallback(&Env::default(), &mut Report::default()).unwrap();
        let names: Vec<_> = fallback.devices().iter().map(|device| &device.name).collect();
        assert_eq!(names, ["ib0", "eth0"]);
    });
}

#[test]
fn interface_lists_are_read_as_people_type_them() {
    isolated(|| {
        let (host, other) = (Host::alone(), Host::alone());
        for (index, name) in ["eth1", "eth10", "eth1.7"].into_iter().enumerate() {
            host.cable(name, &format!("10.77.{index}.1/24"), &other, "");
        }
        let open = |list| Node::open(&host, &[("NCCL_SOCKET_IFNAME", list)]);
        for (list, expected) in [
            ("eth1", "eth1 eth10 eth1.7"),
            ("=eth1", "eth1"),
            ("^=eth1", "eth10 eth1.7"),
            ("=eth1,eth10", "eth1 eth10"),
            ("eth10,", "eth10"),
            ("\"eth10, eth1.7\"\r", "eth10 eth1.7"),
        ] {
            assert_eq!(open(list).device_names().join(" "), expected, "{list}");
        }
        let report = open("eth10,eth9").report;
        let warning =
            report.findings().iter().find(|finding| finding.verdict == Verdict::Warning).unwrap();
        assert!(warning.reason.starts_with("eth9 matches no"), "{warning}");
    });
}

#[test]
fn a_list_that_matches_nothing_usable_names_what_exists() {
    isolated(|| {
        let [host, _other] = Host::pair(1);
        host.sh("ip link add down0 type veth peer name down1
                 ip link add bare0 type veth peer name bare1
                 for bare in bare0 bare1; do ip link set $bare addrgenmode none; ip link set $bare up; done");
        host.await_running("bare0");
        for list in ["eth9", "down0", "bare0"] {
            let error =
                Node::try_open(&host, &[("NCCL_SOCKET_IFNAME", list)]).err().unwrap().to_string();
            let parts = [
                &format!("NCCL_SOCKET_IFNAME={list}"),
                "rail0 (10.77.0.1)",
                "down0 (it is down",
                "bare0 (it has no address)",
            ];
            assert!(parts.iter().all(|part| error.contains(part)), "{error}");
        }
    });
}

#[test]
fn nics_on_one_subnet_each_carry_their_own_traffic() {
    isolated(|| {
        let hosts = [Host::alone(), Host::alone()];
        hosts[0].cable("nic0", "10.77.0.1/24", &hosts[1], "10.77.0.2/24");
        hosts[0].cable("nic1", "10.77.0.3/24", &hosts[1], "10.77.0.4/24");
        let [a, b] = hosts.map(|host| Node::open(&host, &[WORKERS[0], ("WEFT_RAILS", "1")]));
        let mut traffic = Traffic::new(a.on(1), b.on(1), &[1 << 20]).unwrap();
        for _redial in 0..2 {
            let before = ["nic0", "nic1"].map(|name| a.host.sent_bytes(name));
            traffic.deliver(8).unwrap();
            assert!(a.host.sent_bytes("nic0") - before[0] < 64 << 10);
            assert!(a.host.sent_bytes("nic1") - before[1] > 8 << 20);
            // Cutting the cable for longer than a probe waits forces a redial.
            b.host.set_deaf("nic1", true);
            weft_testing::traffic::until(|| Ok((!a.engine.status()[0].rails[0].up).then_some(())))
                .unwrap();
            b.host.set_deaf("nic1", false);
        }
        // Pinned, the replies of this pair would come back through the wrong interface.
        Traffic::new(a.on(1), b.on(0), MIXED).unwrap().deliver(8).unwrap();
    });
}

#[test]
fn a_port_range_and_an_advertised_address_get_through_a_relay() {
    isolated(|| {
        let (a, b, relay) = Relay::between_new_hosts(0, WORKERS);
        let mut traffic = a.traffic_to(&b, MIXED);
        traffic.deliver(32).unwrap();
        assert!(relay.forwarded() > 8 << 20);
        assert_eq!(b.ports(), [41_000]);
    });
}

#[test]
fn a_full_port_range_names_the_setting() {
    isolated(|| {
        let host = Host::alone();
        let nodes = [0; 3].map(|_| Node::open(&host, &[("WEFT_TCP_PORTS", "41000-41001")]));
        let mut listens: Vec<_> = nodes.iter().map(|node| node.on(0).1.listen(0)).collect();
        let error = listens.pop().unwrap().err().unwrap().to_string();
        assert!(
            listens.iter().all(Result::is_ok) && error.contains("WEFT_TCP_PORTS=41000-41001"),
            "{error}"
        );
    });
}

#[test]
fn ipv6_works_with_global_and_link_local_addresses() {
    isolated(|| {
        for addresses in [["fd00:77::1/64", "fd00:77::2/64"], ["", ""]] {
            let hosts = [Host::alone(), Host::alone()];
            hosts[0].cable("eth0", addresses[0], &hosts[1], addresses[1]);
            hosts[0].sh("ip address add 10.77.0.1/24 dev eth0");
            let [a, b] = hosts
                .map(|host| Node::open(&host, &[WORKERS[0], ("NCCL_SOCKET_FAMILY", "AF_INET6")]));
            let mut traffic = a.traffic_to(&b, MIXED);
            traffic.deliver(16).unwrap();
            let prefix = if addresses[0].is_empty() { "[fe80:" } else { "[fd00:77::2]" };
            assert!(a.engine.status()[0].peer_address.starts_with(prefix));
        }
    });
}

#[test]
fn nccl_is_not_given_a_fused_device_that_it_cannot_place() {
    isolated(|| {
        use weft_core::transport::Transport;
        let [host, _other] = Host::pair(2);
        let plugin = host.plugin();
        assert!(plugin.fuse(&[0, 1]).is_err());
        assert_eq!(plugin.fuse(&[1]).unwrap(), 2);
    });
}
