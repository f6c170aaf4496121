//! Two hosts whose rails meet at a switch, and the faults of such a network.
//!
//! Soft-RoCE works only in a kernel's first namespace, so in the guest both hosts and the switch
//! share it, and differ by their interfaces alone.

use crate::cards::{Cards, Change};
use crate::subject::Subject;
use std::collections::BTreeSet;
use std::env;
use std::path::PathBuf;
use tempfile::TempDir;
use weft_testing::hosts::Host;

/// Low enough that a queue forms, and that many cases fit on a small machine.
const RATE: &str = "rate 60mbit burst 64kb latency 20ms";

pub fn is_guest() -> bool {
    env::var_os("RXE_GUEST_OUT").is_some()
}

/// The kernel patches its own code when a hook gets its first chain or loses its last, and QEMU can
/// crash on code that is patched while it runs. These chains stay, so that it happens only once.
pub fn keep_hooks_patched() {
    let chain = |hook| format!("chain {hook} {{ type filter hook {hook} priority 0; }};");
    Host::current().sh(&format!(
        "nft 'table inet lasting {{ {} {} }}'",
        chain("input"),
        chain("output")
    ));
}

#[derive(Clone)]
pub struct Nic {
    pub name: String,
    address: String,
    /// The other end of its cable, and the bridge that this belongs to.
    port: String,
    bridge: String,
}

impl Nic {
    pub fn ip(&self) -> &str {
        self.address.split('/').next().unwrap()
    }
}

pub struct Site {
    pub host: Host,
    pub nics: Vec<Nic>,
    /// What makes a plugin use these NICs.
    pub settings: Vec<(&'static str, String)>,
    pub cards: Option<Cards>,
}

/// Which way a packet crosses a NIC.
#[derive(Clone, Copy, Debug)]
pub enum Way {
    In,
    Out,
}

/// What a firewall does to a packet.
#[derive(Clone, Copy, Debug)]
pub enum Verdict {
    Drop,
    /// It answers with ICMP.
    Reject,
    Reset,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// Some packets of open connections are answered with a reset.
    Resets,
    /// The first flow that carries a long packet this way is dropped, for good.
    DataFlow(Way),
    /// The same for one that comes in, together with all that goes back.
    DataFlowBothWays,
    /// The same as `DataFlow`, for the first that carries a short message, and not just an acknowledgement.
    NoteFlow(Way),
    /// Everything is dropped one way.
    Loss(Way),
    /// This percentage of what comes in is dropped, at random.
    RandomLoss(u32),
    /// Long packets that come in are dropped, as behind a switch port with too small an MTU.
    ShortMtu,
    /// A byte changes in some long packets that come in, and TCP's checksum does not show it.
    ChangedPayload,
    /// The same in every long packet.
    EveryPayloadChanged,
    /// The same in every packet that is long enough, at this offset in its data.
    EveryPacketChanged(usize),
    /// As `ChangedPayload`, in short packets, at this offset in their data.
    ChangedByteOfShortPackets(usize),
    /// Its switch port has a two-hundredth of the speed.
    SlowPort,
    /// Everything that comes in meets this verdict.
    Firewall(Verdict),
    /// Only new connections are reset.
    RefusedCalls,
    CablePulled,
    NicDown,
    AddressLost,
    NicDeleted,
}

/// What ends a fault.
struct Cure {
    host: Host,
    script: String,
    /// As in [`Change`].
    evidence: Option<PathBuf>,
}

pub struct Network {
    switch: Host,
    pub sites: [Site; 2],
    cures: Vec<Cure>,
    /// Where the software NIC's packets pass.
    _fabric: Option<TempDir>,
}

impl Network {
    pub fn new(subject: &Subject, rails: usize) -> Self {
        let fabric = subject.has_software_nic().then(|| TempDir::new_in("/dev/shm").unwrap());
        let site = |side| {
            let site = if is_guest() { guest_site(side, rails) } else { own_site(side, rails) };
            let cards = fabric.as_ref().map(|fabric| Cards::new(&site.nics, fabric.path()));
            Site { cards, ..site }
        };
        let switch = if is_guest() { Host::current() } else { Host::alone() };
        let network = Self { switch, sites: [0, 1].map(site), cures: Vec::new(), _fabric: fabric };
        for (side, rail) in (0..rails).flat_map(|rail| [(0, rail), (1, rail)]) {
            let Site { host, nics, .. } = &network.sites[side];
            if !is_guest() {
                if side == 0 {
                    network
                        .switch
                        .sh(&format!("ip link add name {} up type bridge", nics[rail].bridge));
                }
                host.sh(&network.plug_in(side, rail));
            }
        }
        network.await_running();
        network
    }

    /// Two hosts that a case has cabled by itself, and whose ranks choose their own NICs.
    pub fn of_hosts(hosts: [Host; 2], switch: Host) -> Self {
        let site = |host| Site { host, nics: Vec::new(), settings: Vec::new(), cards: None };
        Self { switch, sites: hosts.map(site), cures: Vec::new(), _fabric: None }
    }

    /// The script with which a host gets a NIC.
    fn plug_in(&self, side: usize, rail: usize) -> String {
        let Nic { name, address, port, bridge } = &self.sites[side].nics[rail];
        let switch = self.switch.path();
        let (mtu, more) = match name.strip_prefix("rail").filter(|_| is_guest()) {
            Some(number) => (9000, format!("rdma link add rxe{number} type rxe netdev {name}")),
            None => (1500, format!("tc qdisc add dev {name} root tbf {RATE}")),
        };
        format!(
            "ip link add {name} address 02:00:00:00:01:{side}{rail} mtu {mtu} type veth \
               peer name {port} mtu {mtu} netns {switch}
             nsenter --net={switch} ip link set {port} master {bridge} up
             ip address add {address} dev {name}; ip link set {name} up; {more}"
        )
    }

    fn await_running(&self) {
        for Site { host, nics, .. } in &self.sites {
            nics.iter().for_each(|nic| host.await_running(&nic.name));
        }
    }

    /// Makes a `change` to a card along with one to the network, which `script` ends on `host`.
    fn add_cure(&mut self, host: Host, mut script: String, change: Option<Change>) {
        let evidence = change.and_then(|Change { begin, end, evidence }| {
            host.sh(&begin);
            script = format!("{script}\n{end}");
            evidence
        });
        self.cures.push(Cure { host, script, evidence });
    }

    /// Sets the queue of a host's NIC, in the words of `tc`.
    pub fn shape(&mut self, side: usize, rail: usize, queue: &str) {
        let Site { host, nics, cards, .. } = &self.sites[side];
        let name = &nics[rail].name;
        // With a handle of its own it is a new queue. The old one may hold a packet that is longer
        // than the new burst, and would never send it or any other.
        host.sh(&format!("tc qdisc replace dev {name} root handle 1: tbf {queue}"));
        let cure = match is_guest() {
            true => format!("tc qdisc del dev {name} root"),
            false => format!("tc qdisc replace dev {name} root tbf {RATE}"),
        };
        let change = cards.as_ref().map(|cards| cards.shape(&nics[rail], queue));
        self.add_cure(host.clone(), cure, change);
    }

    /// Starts a fault at one NIC.
    pub fn begin(&mut self, side: usize, rail: usize, fault: Fault) {
        let Site { host, nics, cards, .. } = &self.sites[side];
        let Nic { name, address, port, .. } = &nics[rail];
        let table = format!("inet fault{}", self.cures.len());
        let filter = |way, rules: &[&str]| {
            let (hook, nic) = match way {
                Way::In => ("input", format!("iifname {name}")),
                Way::Out => ("output", format!("oifname {name}")),
            };
            let rules: String = rules.iter().map(|rule| format!("{nic} {rule}; ")).collect();
            let script = format!(
                "nft 'table {table} {{ \
                   set chosen {{ type inet_service . inet_service; flags dynamic; size 1; }}; \
                   chain rules {{ type filter hook {hook} priority 0; {rules} }}; }}'"
            );
            (host, script, format!("nft delete table {table}"))
        };
        let one_flow = |way, packets: &str| {
            let choose = format!("{packets} add @chosen {{ th sport . th dport }}");
            filter(way, &[&choose, "th sport . th dport @chosen counter drop"])
        };
        // A packet that has crossed only veth has no checksum yet.
        let change_every = |packets: &str, offset: usize| {
            let bit = 8 * (32 + offset);
            filter(Way::In, &[&format!("meta l4proto tcp {packets} counter @th,{bit},8 set 0x5a")])
        };
        let change_byte = |packets: &str, offset: usize| {
            change_every(&format!("{packets} numgen inc mod 23 == 5"), offset)
        };
        let (place, script, cure) = match fault {
            Fault::Resets => filter(
                Way::In,
                &[
                    "tcp flags & (syn | rst) == 0 numgen random mod 16 == 0 counter reject with tcp reset",
                ],
            ),
            Fault::DataFlow(way) => one_flow(way, "meta length > 1200"),
            Fault::DataFlowBothWays => {
                let (host, script, cure) = one_flow(Way::In, "meta length > 1200");
                let back = format!(
                    "nft 'table {table} {{ chain back {{ type filter hook output priority 0; \
                       th dport . th sport @chosen drop; }}; }}'"
                );
                (host, format!("{script}; {back}"), cure)
            }
            Fault::NoteFlow(way) if is_guest() || cards.is_some() => {
                one_flow(way, "meta l4proto udp meta length 60-1200")
            }
            Fault::NoteFlow(way) => one_flow(way, "tcp flags & psh == psh meta length < 1200"),
            Fault::Loss(way) => filter(way, &["counter drop"]),
            Fault::RandomLoss(percent) => {
                filter(Way::In, &[&format!("numgen random mod 100 < {percent} counter drop")])
            }
            Fault::ShortMtu => filter(Way::In, &["meta length > 1200 counter drop"]),
            Fault::ChangedPayload => change_byte("meta length > 1200", 500),
            Fault::EveryPayloadChanged => change_every("meta length > 1200", 500),
            Fault::EveryPacketChanged(offset) => {
                change_every(&format!("meta length > {}", 52 + offset), offset)
            }
            Fault::ChangedByteOfShortPackets(offset) => {
                change_byte(&format!("meta length {}-1200", 53 + offset), offset)
            }
            Fault::Firewall(Verdict::Drop) => filter(Way::In, &["counter drop"]),
            Fault::Firewall(Verdict::Reject) => filter(Way::In, &["counter reject"]),
            Fault::Firewall(Verdict::Reset) => filter(
                Way::In,
                &["meta l4proto tcp counter reject with tcp reset", "counter reject"],
            ),
            Fault::RefusedCalls => {
                filter(Way::In, &["tcp flags & (syn | ack) == syn counter reject with tcp reset"])
            }
            Fault::SlowPort => (
                &self.switch,
                format!("tc qdisc add dev {port} root tbf rate 300kbit burst 8kb latency 200ms"),
                format!("tc qdisc del dev {port} root"),
            ),
            Fault::CablePulled => {
                (&self.switch, format!("ip link set {port} down"), format!("ip link set {port} up"))
            }
            Fault::NicDown => {
                (host, format!("ip link set {name} down"), format!("ip link set {name} up"))
            }
            Fault::AddressLost => {
                let change = |verb| format!("ip address {verb} {address} dev {name}");
                (host, change("del"), change("add"))
            }
            Fault::NicDeleted => (host, format!("ip link del {name}"), self.plug_in(side, rail)),
        };
        place.sh(&script);
        let change = cards.as_ref().and_then(|cards| cards.suffer(&nics[rail], fault));
        self.add_cure(place.clone(), cure, change);
    }

    /// Whether the newest fault, a firewall's, has met a packet.
    pub fn has_struck(&self) -> bool {
        let Cure { host, script, evidence } = self.cures.last().unwrap();
        if let Some(file) = evidence {
            return file.exists();
        }
        let listing = host.sh(&script.replace("delete", "list"));
        listing.split("counter packets ").skip(1).any(|count| !count.starts_with("0 "))
    }

    /// Drops the connection that has the most bytes waiting at `side` for a window
    /// that the peer has closed. It does so as packets leave or as they arrive, and returns false if
    /// there is none.
    pub fn drop_blocked_flow(&mut self, side: usize, way: Way) -> bool {
        let listing = self.sites[side].host.sh("ss -Htno | grep persist | sort -k3 -n | tail -n 1");
        let port = |field| listing.split_whitespace().nth(field)?.rsplit(':').next();
        let (Some(from), Some(to)) = (port(3), port(4)) else { return false };
        let (there, back) = (
            format!("tcp sport {from} tcp dport {to}"),
            format!("tcp sport {to} tcp dport {from}"),
        );
        match way {
            Way::Out => self.drop_flows(side, "output", &there),
            Way::In => {
                // The news that the window has opened is lost too.
                self.drop_flows(1 - side, "input", &there);
                self.drop_flows(side, "input", &back);
            }
        }
        true
    }

    /// Drops the packets that `pattern` matches, in the words of `nft`.
    pub fn drop_flows(&mut self, side: usize, hook: &str, pattern: &str) {
        let host = &self.sites[side].host;
        host.sh(&format!(
            "nft 'table inet flows {{ chain rules {{ type filter hook {hook} priority 0; \
               {pattern} counter drop; }}; }}'"
        ));
        self.add_cure(host.clone(), "nft delete table inet flows".into(), None);
    }

    /// The bytes that have left through a host's NIC.
    pub fn sent_bytes(&self, side: usize, rail: usize) -> u64 {
        self.sites[side].host.sent_bytes(&self.sites[side].nics[rail].name)
    }

    /// The local ports of a process's TCP connections.
    pub fn ports_of(&self, side: usize, process: u32) -> BTreeSet<String> {
        let listing = self.sites[side].host.sh(&format!("ss -Htnp | grep pid={process},"));
        let port = |row: &str| Some(row.split_whitespace().nth(3)?.rsplit(':').next()?.into());
        listing.lines().filter_map(port).collect()
    }

    /// Resets every TCP connection of a host.
    pub fn reset_connections(&self, side: usize) {
        self.sites[side].host.sh("ss -K -t state established");
    }

    /// Ends the newest fault.
    pub fn heal_last(&mut self) {
        let Cure { host, script, .. } = self.cures.pop().unwrap();
        host.sh(&script);
    }

    pub fn heal(&mut self) {
        while !self.cures.is_empty() {
            self.heal_last();
        }
        self.await_running();
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        // The next case uses the same devices.
        if is_guest() {
            self.heal();
            replace_spoilt_devices();
        }
    }
}

/// When a Soft-RoCE port goes down, the queue pair of the kernel's connection manager fails for
/// good. Weft's verbs transport does without it, but libfabric could connect no more.
fn replace_spoilt_devices() {
    Host::current().sh(
        "for n in $(rdma resource show qp | sed -n 's|^link rxe\\(.\\)/.* GSI state ERR .*|\\1|p'); do
           rdma link delete rxe$n; rdma link add rxe$n type rxe netdev rail$n
         done",
    );
}

fn own_site(side: usize, rails: usize) -> Site {
    let nic = |rail| Nic {
        name: format!("rail{rail}"),
        address: format!("10.77.{rail}.{}/24", side + 1),
        port: format!("port{side}{rail}"),
        bridge: format!("bridge{rail}"),
    };
    let host = Host::alone();
    // Or a NIC that has lost its address would still have a link-local one.
    host.sh("echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6");
    Site {
        host,
        nics: (0..rails).map(nic).collect(),
        settings: vec![("NCCL_SOCKET_IFNAME", "rail".into())],
        cards: None,
    }
}

/// Takes every other device of `tests/rigs/rxe-guest`.
fn guest_site(side: usize, rails: usize) -> Site {
    let numbers = (0..rails).map(|rail| 2 * rail + side);
    let nic = |number| Nic {
        name: format!("rail{number}"),
        address: format!("192.0.2.{}/24", number + 1),
        port: format!("sw{number}"),
        bridge: "switch".into(),
    };
    let list =
        |prefix| numbers.clone().map(|n| format!("{prefix}{n}")).collect::<Vec<_>>().join(",");
    // The libraries take many seconds to open each device here, so they get one.
    let settings = vec![
        ("NCCL_IB_HCA", list("rxe")),
        ("NCCL_SOCKET_IFNAME", list("rail")),
        ("FI_VERBS_DEVICE_NAME", format!("rxe{side}")),
        ("UCX_NET_DEVICES", format!("rxe{side}:1")),
    ];
    Site { host: Host::current(), nics: numbers.map(nic).collect(), settings, cards: None }
}
