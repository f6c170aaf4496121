//! Networks whose addresses and routes make it hard to find the peer, or the NIC that was meant.

use super::Outcome;
use crate::job::{EVENTUALLY, Job, MIXED, RECEIVER, SENDER};
use crate::network::{Network, is_guest};
use crate::subject::Subject;
use weft_testing::assert_says;
use weft_testing::hosts::Host;

cases! {
    routes_by_source: |subject| routed_rails(subject, IPV4, "rule add from $own lookup 10$k"),
    routes_by_ipv6_source: |subject| routed_rails(subject, IPV6, "rule add from $own lookup 10$k"),
    routes_by_interface: |subject| routed_rails(subject, IPV4, "rule add oif fab$k lookup 10$k"),
    routes_by_metric: |subject| routed_rails(subject, IPV4, "route add default via $router metric 10$k"),
    routes_only_through_a_nic_that_is_left_out: routes_only_through_a_nic_that_is_left_out,
    host_address_on_loopback: host_address_on_loopback,
    ipv4_link_local_cable: |subject| link_local_cable(subject, ["169.254.41.7/16", "169.254.88.9/16"]),
    ipv6_link_local_cable: |subject| link_local_cable(subject, ["", ""]),
    link_local_cables_crossed: link_local_cables_crossed,
    link_local_cable_to_elsewhere: link_local_cable_to_elsewhere,
    one_family_in_common: |subject| one_address_works(subject, "fd61:5::$n/64", "true"),
    secondary_address_in_common: |subject| one_address_works(subject, "10.69.0.$n/24", "true"),
    last_of_many_addresses_in_common: |subject| one_address_works(subject, "10.69.0.$n/24", MANY_ADDRESSES),
    alias_in_common: |subject| one_address_works(subject, "10.69.0.$n/24 label nic0:1", "true"),
    only_link_local_addresses_in_common: only_link_local_addresses_in_common,
    first_address_filtered: first_address_filtered,
    last_of_many_nics_in_common: last_of_many_nics_in_common,
    one_subnet_and_the_meant_nic_answers_arp: |subject| one_subnet(subject, "fast0", 2),
    one_subnet_and_the_other_nic_answers_arp: |subject| one_subnet(subject, "slow0", 2),
    one_subnet_and_strict_filtering: |subject| one_subnet(subject, "fast0", 1),
    one_subnet_and_ipv6: one_subnet_and_ipv6,
    exclusion_list: exclusion_list,
}

/// What a few rounds of [`MIXED`] come to at least, and far more than set-up and probes of a rail.
const BULK: u64 = 2 << 20;
/// Neighbour discovery and the like stay below this.
const CHATTER: u64 = 8 << 10;

/// The option of `ip` for a family, and the address of host `$n` on its link `$k` to the router.
type Family = (&'static str, fn(&str) -> String, u8);
const IPV4: Family = ("-4", |host| format!("10.7$k.$n.{host}"), 30);
const IPV6: Family = ("-6", |host| format!("fd7$k:$n::{host}"), 64);

const MANY_ADDRESSES: &str = "for k in $(seq 20); do ip address add 10.$n.$k.1/24 dev nic0; done";

/// Two hosts, and one between them.
struct Layout {
    hosts: [Host; 2],
    middle: Host,
}

impl Layout {
    /// Only TCP's choices are under test, and with workers it opens every kind of socket.
    fn new(subject: &Subject) -> Result<Self, super::Skip> {
        match subject.name {
            "tcp_workers" if !is_guest() => Ok(Self::for_any_transport()),
            _ => Err("TCP chooses the addresses, and runs it with workers"),
        }
    }

    /// For a case in which a library finds its own way, once its side channel has.
    fn with_side_channel(subject: &Subject) -> Result<Self, super::Skip> {
        match subject.name {
            "libfabric_tagged" => Ok(Self::for_any_transport()),
            _ => Self::new(subject),
        }
    }

    fn for_any_transport() -> Self {
        let [a, b, middle] = [(); 3].map(|()| {
            let host = Host::alone();
            host.sh("cd /proc/sys/net; echo 0 | tee ipv6/conf/default/accept_dad \
                       ipv4/conf/all/rp_filter ipv4/conf/default/rp_filter");
            host
        });
        middle.sh("cd /proc/sys/net; echo 1 | tee ipv4/ip_forward ipv6/conf/all/forwarding");
        Self { hosts: [a, b], middle }
    }

    /// Runs a script on both hosts, in which `$n` is 1 or 2, `$peer` is the other number, and
    /// `middle` runs a command there. `uplink NAME` cables a NIC to the middle's `NAME-$n`.
    fn on_both(&self, script: &str) {
        let middle = self.middle.path();
        for (host, n) in self.hosts.iter().zip(1..) {
            host.sh(&format!(
                "n={n} peer={}; middle() {{ nsenter --net={middle} \"$@\"; }}
                 uplink() {{
                   ip link add $1 up type veth peer name $1-$n netns {middle}
                   middle ip link set $1-$n up
                 }}
                 {script}",
                3 - n
            ));
        }
    }

    /// Starts a job once every NIC is running.
    fn start(&self, subject: &Subject, settings: &[(&str, &str)]) -> Job {
        for host in self.hosts.iter().chain([&self.middle]) {
            let names = host.sh("ip -brief link show type veth | cut -d@ -f1");
            names.lines().for_each(|name| host.await_running(name));
        }
        Job::on(subject, Network::of_hosts(self.hosts.clone(), self.middle.clone()), settings)
    }

    /// Carries messages both ways, until each of `nics` has sent its share on both hosts.
    #[track_caller]
    fn carry(&self, job: &mut Job, nics: &[&str]) {
        let sent = |side: usize| nics.iter().map(move |nic| self.hosts[side].sent_bytes(nic));
        for from in [SENDER, RECEIVER] {
            let before: Vec<_> = sent(from).collect();
            let connection = job.connect(from, MIXED);
            job.wait(EVENTUALLY, "the NICs that were meant to carry it", |_| {
                sent(from).zip(&before).all(|(now, before)| now > before + BULK)
            });
            job.drain(connection);
        }
    }

    #[track_caller]
    fn assert_idle(&self, nic: &str) {
        let sent = self.hosts.each_ref().map(|host| host.sent_bytes(nic));
        assert!(sent.iter().all(|&bytes| bytes < CHATTER), "{nic} sent {sent:?} bytes");
    }
}

/// The warnings of both ranks about where traffic goes.
fn warnings(job: &Job) -> [Vec<String>; 2] {
    let is_about_routing = |line: &&str| {
        ["arp_ignore", "carries traffic", "goes through"].iter().any(|words| line.contains(words))
    };
    job.ranks
        .each_ref()
        .map(|rank| rank.log().lines().filter(is_about_routing).map(Into::into).collect())
}

#[track_caller]
fn assert_no_warning(job: &Job) {
    assert_eq!(warnings(job), [[""; 0]; 2]);
}

#[track_caller]
fn assert_one_warning_each(job: &Job, parts: &[&str]) {
    for warnings in warnings(job) {
        assert_eq!(warnings.len(), 1, "{warnings:?}");
        assert_says(&warnings[0], parts);
    }
}

/// `mgmt0`, `fab1` and `fab2` each have a subnet to the router. The main table's default route is
/// through `mgmt0`, and `routing` is what `ip` is told for each of the others.
fn cable_to_router(layout: &Layout, (family, address, bits): Family, routing: Option<&str>) {
    let (router, own) = (address("1"), address("2"));
    let routing = routing.map_or("true".into(), |routing| format!("ip {family} {routing}"));
    layout.on_both(&format!(
        "k=0; for nic in mgmt0 fab1 fab2; do
           own={own} router={router}; uplink $nic
           ip address add $own/{bits} dev $nic; middle ip address add $router/{bits} dev $nic-$n
           if [ $k = 0 ]; then ip route add default via $router metric 1
           else ip route add default via $router table 10$k; {routing}; fi
           k=$((k + 1))
         done"
    ));
}

fn routed_rails(subject: &Subject, family: Family, routing: &str) -> Outcome {
    let layout = Layout::new(subject)?;
    cable_to_router(&layout, family, Some(routing));
    let mut job = layout.start(subject, &[("NCCL_SOCKET_IFNAME", "fab")]);
    layout.carry(&mut job, &["fab1", "fab2"]);
    layout.assert_idle("mgmt0");
    assert_no_warning(&job);
    Ok(())
}

fn routes_only_through_a_nic_that_is_left_out(subject: &Subject) -> Outcome {
    let layout = Layout::with_side_channel(subject)?;
    cable_to_router(&layout, IPV4, None);
    let mut job = layout.start(subject, &[("NCCL_SOCKET_IFNAME", "fab1")]);
    layout.carry(&mut job, &["mgmt0"]);
    assert_one_warning_each(&job, &["mgmt0 carries traffic", "NCCL_SOCKET_IFNAME", "ip rule"]);
    Ok(())
}

/// Routing on the host: the uplinks have only link-local addresses, and replies take the other one.
fn host_address_on_loopback(subject: &Subject) -> Outcome {
    let layout = Layout::new(subject)?;
    layout.on_both(
        "ip address add 10.80.0.$n/32 dev lo
         for k in 0 1; do
           uplink up$k; ip address add fe80::$n:$k/64 dev up$k; middle ip address add fe80::9/64 dev up$k-$n
         done
         ip route add 10.80.0.$peer via inet6 fe80::9 dev up0
         middle ip route add 10.80.0.$n via inet6 fe80::$n:1 dev up1-$n",
    );
    for list in ["auto", "up", "lo"] {
        let mut job = layout.start(subject, &[("NCCL_SOCKET_IFNAME", list)]);
        layout.carry(&mut job, &["up0"]);
        assert_no_warning(&job);
    }
    Ok(())
}

fn add_lan(Layout { hosts: [a, b], .. }: &Layout) {
    a.cable("lan0", "10.61.0.1/24", b, "10.61.0.2/24");
}

fn link_local_cable(subject: &Subject, addresses: [&str; 2]) -> Outcome {
    let layout = Layout::new(subject)?;
    add_lan(&layout);
    layout.hosts[0].cable("direct0", addresses[0], &layout.hosts[1], addresses[1]);
    let mut job = layout.start(subject, &[]);
    layout.carry(&mut job, &["direct0"]);
    assert_no_warning(&job);
    Ok(())
}

/// The engine pairs the first with the first, and no address says that this is wrong.
fn link_local_cables_crossed(subject: &Subject) -> Outcome {
    let layout = Layout::new(subject)?;
    let [a, b] = &layout.hosts;
    for (here, there) in [(10, 21), (11, 20)] {
        a.sh(&format!(
            "ip link add direct{} index {here} up type veth peer name direct{} index {there} netns {}",
            here % 2,
            there % 2,
            b.path()
        ));
    }
    b.sh("ip link set direct0 up; ip link set direct1 up");
    let mut job = layout.start(subject, &[]);
    layout.carry(&mut job, &["direct0", "direct1"]);
    Ok(())
}

/// NCCL may choose such a NIC for its speed, and the job ran before it was plugged in.
fn link_local_cable_to_elsewhere(subject: &Subject) -> Outcome {
    let layout = Layout::new(subject)?;
    add_lan(&layout);
    layout.on_both("uplink direct0");
    let mut job = layout.start(subject, &[("WEFT_RAILS", "1")]);
    job.device = 1;
    layout.carry(&mut job, &["lan0"]);
    assert_one_warning_each(&job, &["direct0 does not reach", "goes through lan0"]);
    Ok(())
}

/// Each host's first address is on a subnet of its own, as are those that `more` adds.
fn one_address_works(subject: &Subject, shared: &str, more: &str) -> Outcome {
    let layout = Layout::new(subject)?;
    let [a, b] = &layout.hosts;
    layout.on_both("echo 1 >/proc/sys/net/ipv6/conf/default/addr_gen_mode");
    a.cable("nic0", "192.168.1.1/24", b, if shared.contains("::") { "" } else { "192.168.2.1/24" });
    layout.on_both(&format!("{more}; ip address add {shared} dev nic0"));
    layout.carry(&mut layout.start(subject, &[]), &["nic0"]);
    Ok(())
}

fn only_link_local_addresses_in_common(subject: &Subject) -> Outcome {
    let layout = Layout::new(subject)?;
    layout.hosts[0].cable("nic0", "10.69.0.1/24", &layout.hosts[1], "fd61:5::2/64");
    layout.carry(&mut layout.start(subject, &[]), &["nic0"]);
    Ok(())
}

/// One host drops IPv4 and the other resets it. Neither passes for a peer that has gone.
fn first_address_filtered(subject: &Subject) -> Outcome {
    let layout = Layout::new(subject)?;
    let [a, b] = &layout.hosts;
    a.cable("nic0", "10.69.0.1/24", b, "10.69.0.2/24");
    layout.on_both("ip address add fd61:5::$n/64 dev nic0");
    a.filter_input("old", "meta nfproto ipv4 tcp flags == syn drop");
    b.filter_input("old", "meta nfproto ipv4 tcp flags == syn reject with tcp reset");
    layout.carry(&mut layout.start(subject, &[]), &["nic0"]);
    Ok(())
}

/// Neither the handle nor the engine's list of rails has room for the one that leads to the peer.
fn last_of_many_nics_in_common(subject: &Subject) -> Outcome {
    let layout = Layout::new(subject)?;
    layout.on_both(
        "for k in $(seq 11); do
           echo link add idle$k up type veth peer name end$k; echo link set end$k up
           echo address add 10.$n.$k.1/24 dev idle$k
         done | ip -batch -",
    );
    add_lan(&layout);
    layout.carry(&mut layout.start(subject, &[]), &["lan0"]);
    Ok(())
}

/// `slow0` and `fast0` are on one switch and subnet, and `winner` has answered ARP for `fast0`.
fn cable_to_switch(layout: &Layout, winner: &str, rp_filter: u8) {
    layout.middle.sh("ip link add switch up type bridge");
    let winner = if winner == "slow0" { 3 } else { 5 };
    layout.on_both(&format!(
        "echo {rp_filter} >/proc/sys/net/ipv4/conf/all/rp_filter
         for nic in slow0/3 fast0/5; do
           k=${{nic#*/}} nic=${{nic%/*}}; uplink $nic; middle ip link set $nic-$n master switch
           ip link set $nic address 02:00:00:00:0$k:0$n; ip address add 10.65.$k.$n/20 dev $nic
         done
         ip neigh replace 10.65.5.$peer dev fast0 nud reachable lladdr 02:00:00:00:0{winner}:0$peer"
    ));
}

const FAST_NIC: &[(&str, &str)] = &[("NCCL_SOCKET_IFNAME", "fast0")];

/// What a warning says must mend it.
fn one_subnet(subject: &Subject, winner: &str, rp_filter: u8) -> Outcome {
    let layout = Layout::new(subject)?;
    layout.on_both("echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6");
    cable_to_switch(&layout, winner, rp_filter);
    let mut job = layout.start(subject, FAST_NIC);
    if (winner, rp_filter) != ("fast0", 2) {
        layout.carry(&mut job, &[]);
        // Which host notices depends on which NIC wins the later ARP requests.
        let warnings = warnings(&job);
        assert!(warnings.iter().all(|own| own.len() <= 1), "{warnings:?}");
        let advice = warnings.concat().pop().expect("a warning");
        assert_says(&advice, &["fast0 and slow0 are on one subnet"]);
        drop(job);
        advice.split('`').skip(1).step_by(2).for_each(|command| layout.on_both(command));
        job = layout.start(subject, FAST_NIC);
    }
    assert_only_the_fast_nic_carries(&layout, &mut job);
    Ok(())
}

/// IPv6 asks each NIC for its own address alone, so its link-local addresses need no setting.
fn one_subnet_and_ipv6(subject: &Subject) -> Outcome {
    let layout = Layout::new(subject)?;
    cable_to_switch(&layout, "fast0", 1);
    assert_only_the_fast_nic_carries(&layout, &mut layout.start(subject, FAST_NIC));
    Ok(())
}

#[track_caller]
fn assert_only_the_fast_nic_carries(layout: &Layout, job: &mut Job) {
    // The switch's end of the cable counts what a host receives.
    let stray = || {
        let received = ["slow0-1", "slow0-2"].map(|port| layout.middle.sent_bytes(port));
        let sent = layout.hosts.each_ref().map(|host| host.sent_bytes("slow0"));
        received.iter().chain(&sent).sum::<u64>()
    };
    let before = stray();
    layout.carry(job, &["fast0"]);
    assert!(stray() - before < BULK / 10, "slow0 carried {} bytes", stray() - before);
    assert_no_warning(job);
}

/// Neither loopback nor a container's bridge may become the first device.
fn exclusion_list(subject: &Subject) -> Outcome {
    let layout = Layout::with_side_channel(subject)?;
    layout.on_both("uplink docker0; ip address add 172.17.0.1/16 dev docker0");
    layout.hosts[0].cable("mgmt0", "10.60.0.1/24", &layout.hosts[1], "10.60.0.2/24");
    add_lan(&layout);
    let mut job = layout.start(subject, &[("NCCL_SOCKET_IFNAME", "^mgmt"), ("WEFT_RAILS", "1")]);
    layout.carry(&mut job, &["lan0"]);
    layout.assert_idle("mgmt0");
    assert_no_warning(&job);
    Ok(())
}
