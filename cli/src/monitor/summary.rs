//! The rows of `weft top`, from two looks at the host.

use super::{Engine, HostSnapshot, directions};
use crate::text::figure;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;
use weft_metrics::{Cause, Flow, Peer, Rail, Snapshot};

/// A shorter wait is part of ordinary traffic.
const STALL: Duration = Duration::from_secs(1);
/// An engine with connections that has not published for this long is not running.
const SILENCE: Duration = Duration::from_secs(3);

type Count = fn(&Rail) -> u64;

/// What can be wrong with a rail's links, the worst first.
const SYMPTOMS: [(&str, Count); 4] = [
    ("down", |rail| rail.links_down),
    ("mtu", |rail| rail.links_mtu),
    ("lossy", |rail| rail.links_lossy),
    ("slow", |rail| rail.links_slow),
];

pub const RANK_COLUMNS: [&str; 9] =
    ["RANK", "PID", "TRANSPORT", "CONNS", "SEND", "RECEIVE", "MSG/S", "ON PEER", "STATE"];
pub const RAIL_COLUMNS: [&str; 11] = [
    "RANK", "RAIL", "LINKS", "SEND", "RECEIVE", "RATIO", "RETX", "CORRUPT", "FAILOVER", "RECONN",
    "STATE",
];
pub const WAIT_COLUMNS: [&str; 7] =
    ["RANK", "FOR", "REQUEST", "PEER", "PENDING", "BYTES", "WAITS FOR"];

/// Columns that are left out while every row has this cell, so that 80 columns hold a long state.
pub const OPTIONAL_COLUMNS: [(&str, &str); 2] = [("RATIO", "-"), ("CORRUPT", "0")];

/// How much attention a row deserves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Fine,
    Notable,
    Bad,
}

pub struct TableRow {
    pub health: Health,
    pub cells: Vec<String>,
}

#[derive(Default)]
pub struct Summary {
    pub ranks: Vec<TableRow>,
    /// The worst come first.
    pub rails: Vec<TableRow>,
    /// The oldest come first.
    pub waits: Vec<TableRow>,
    pub problems: Vec<String>,
}

impl Summary {
    pub fn new(host: &HostSnapshot, before: &HostSnapshot) -> Self {
        let mut summary = Self { problems: host.problems.clone(), ..Self::default() };
        let mut waits = Vec::new();
        for engine in &host.engines {
            let before = before.engines.iter().find(|earlier| earlier.source == engine.source);
            let change = Change { engine, before: before.map(|engine| &engine.snapshot) };
            summary.ranks.push(change.rank());
            summary.rails.extend(change.rails());
            waits.extend(change.waits());
        }
        summary.rails.sort_by_key(|line| Reverse(line.health));
        waits.sort_by_key(|(time, _)| Reverse(*time));
        summary.waits = waits.into_iter().map(|(_, line)| line).collect();
        summary
    }
}

/// An engine, and its snapshot at the last refresh. Sums are floats, which no input overflows.
struct Change<'a> {
    engine: &'a Engine,
    before: Option<&'a Snapshot>,
}

impl Change<'_> {
    fn name(&self) -> String {
        let by_pid = || format!("({})", self.engine.source.pid);
        self.engine.snapshot.rank.map_or_else(by_pid, |rank| rank.to_string())
    }

    /// How fast `total` grew each second, if there is an earlier snapshot.
    fn rate(&self, total: impl Fn(&Snapshot) -> f64) -> Option<f64> {
        let (now, before) = (&self.engine.snapshot, self.before?);
        let seconds = now.time.duration_since(before.time).ok()?.as_secs_f64();
        Some(if seconds > 0.0 { (total(now) - total(before)).max(0.0) / seconds } else { 0.0 })
    }

    fn rank(&self) -> TableRow {
        let Engine { source, snapshot, age } = self.engine;
        let connections: f64 = flows(snapshot).map(|flow| flow.connections as f64).sum();
        let rate = |of: fn(&Peer) -> f64| self.rate(|snapshot| snapshot.peers.iter().map(of).sum());
        // Only a sender can tell: a receiver hears nothing of a piece until all of it has landed.
        let on_peer = rate(|peer| peer.send.waiting_for_peer.as_secs_f64());
        let on_wire = rate(|peer| peer.send.on_the_wire.as_secs_f64());
        let share = on_peer.zip(on_wire).map(|(peer, wire)| peer / (peer + wire));
        let messages = rate(|peer| peer.send.messages as f64 + peer.receive.messages as f64);
        let stall = flows(snapshot).filter_map(|flow| Some(flow.oldest?.time)).max();
        let (health, state) = match stall.filter(|&stall| stall >= STALL) {
            _ if connections > 0.0 && *age > SILENCE => {
                (Health::Bad, format!("stopped {}", span(*age)))
            }
            _ if flows(snapshot).any(|flow| flow.failures > 0) && messages == Some(0.0) => {
                (Health::Bad, "failed".into())
            }
            Some(stall) => (Health::Notable, format!("waiting {}", span(stall))),
            None if connections == 0.0 || messages == Some(0.0) => (Health::Fine, "idle".into()),
            None => (Health::Fine, "running".into()),
        };
        let cells = vec![
            snapshot.rank.map_or("-".into(), |rank| rank.to_string()),
            source.pid.to_string(),
            snapshot.transport.clone(),
            connections.to_string(),
            speed(rate(|peer| peer.send.bytes as f64)),
            speed(rate(|peer| peer.receive.bytes as f64)),
            messages.map_or("-".into(), |rate| format!("{rate:.0}")),
            share
                .filter(|share| share.is_finite())
                .map_or("-".into(), |share| format!("{:.0}%", 100.0 * share)),
            state,
        ];
        TableRow { health, cells }
    }

    fn rails(&self) -> Vec<TableRow> {
        let mut by_device = BTreeMap::<&str, Vec<(&str, &str)>>::new();
        for peer in &self.engine.snapshot.peers {
            for (device, rail) in &peer.rails {
                let found = SYMPTOMS.iter().filter(|(_, links)| links(rail) > 0);
                let found = found.map(|(symptom, _)| (*symptom, peer.name.as_str()));
                by_device.entry(device).or_default().extend(found);
            }
        }
        by_device.into_iter().map(|(device, symptoms)| self.rail(device, &symptoms)).collect()
    }

    /// Each of the `symptoms` comes with the peer towards which it shows.
    fn rail(&self, device: &str, symptoms: &[(&str, &str)]) -> TableRow {
        let sum = |snapshot: &Snapshot, of: fn(&Rail) -> u64| -> f64 {
            let rails = snapshot.peers.iter().flat_map(|peer| &peer.rails);
            rails.filter(|(name, _)| name == device).map(|(_, rail)| of(rail) as f64).sum()
        };
        let total = |of| sum(&self.engine.snapshot, of);
        let up = total(|rail| rail.links_up);
        let unfit: f64 = SYMPTOMS.iter().map(|&(_, links)| total(links)).sum();
        let describe = |&(symptom, _): &(&str, _)| {
            let peers: Vec<_> = symptoms.iter().filter(|found| found.0 == symptom).collect();
            match peers[..] {
                [] => None,
                _ if up == 0.0 && peers.len() == symptoms.len() => Some(symptom.into()),
                [(_, peer)] => Some(format!("{symptom} to {peer}")),
                _ => Some(format!("{symptom} to {} peers", peers.len())),
            }
        };
        let (health, state) = match SYMPTOMS.iter().filter_map(describe).collect::<Vec<_>>() {
            states if states.is_empty() => {
                (Health::Fine, if up > 0.0 { "up" } else { "unused" }.into())
            }
            states => (if up == 0.0 { Health::Bad } else { Health::Notable }, states.join(", ")),
        };
        let corrupt_frames = total(|rail| rail.corrupt_frames);
        let health = if corrupt_frames > 0.0 { health.max(Health::Notable) } else { health };
        let ratio = compression_ratio(
            total(|rail| rail.sent_bytes),
            total(|rail| rail.bytes_before_compression),
            total(|rail| rail.bytes_after_compression),
        );
        let cells = vec![
            self.name(),
            device.into(),
            format!("{up}/{}", up + unfit),
            speed(self.rate(|snapshot| sum(snapshot, |rail| rail.sent_bytes))),
            speed(self.rate(|snapshot| sum(snapshot, |rail| rail.received_bytes))),
            ratio.map_or("-".into(), |ratio| format!("{ratio:.2}x")),
            total(|rail| rail.retransmits).to_string(),
            corrupt_frames.to_string(),
            total(|rail| rail.failovers).to_string(),
            total(|rail| rail.reconnects).to_string(),
            state,
        ];
        TableRow { health, cells }
    }

    fn waits(&self) -> impl Iterator<Item = (Duration, TableRow)> {
        let peers = self.engine.snapshot.peers.iter();
        let flows = peers.flat_map(|peer| directions(peer).map(|(verb, flow)| (peer, verb, flow)));
        flows.filter_map(|(peer, verb, flow)| {
            let wait = flow.oldest.filter(|wait| wait.time >= STALL)?;
            let (health, cause) = match wait.cause {
                Cause::Peer if verb == "send" => (Health::Notable, "peer's receive"),
                Cause::Peer => (Health::Notable, "peer's send"),
                Cause::Wire => (Health::Notable, "bytes in flight"),
                Cause::Path => (Health::Bad, "a working path"),
            };
            let cells = vec![
                self.name(),
                span(wait.time),
                format!("{verb} #{}", wait.after_messages.saturating_add(1)),
                peer.name.clone(),
                flow.pending.to_string(),
                bytes(flow.pending_bytes as f64),
                cause.into(),
            ];
            Some((wait.time, TableRow { health, cells }))
        })
    }
}

fn flows(snapshot: &Snapshot) -> impl Iterator<Item = &Flow> {
    snapshot.peers.iter().flat_map(|peer| [&peer.send, &peer.receive])
}

/// Over all that was `sent`, since a little that shrank well says nothing of what the rail gains.
fn compression_ratio(sent: f64, before: f64, after: f64) -> Option<f64> {
    let uncompressed = (sent - before).max(0.0);
    (after > 0.0).then(|| (uncompressed + before) / (uncompressed + after))
}

fn bytes(count: f64) -> String {
    let units = [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    match units.into_iter().find(|(size, _)| count >= *size) {
        Some((size, unit)) => format!("{} {unit}", figure(count / size)),
        None => format!("{:.0} B", count.abs()),
    }
}

fn speed(rate: Option<f64>) -> String {
    rate.map_or("-".into(), |rate| bytes(rate) + "/s")
}

fn span(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
    }
}
