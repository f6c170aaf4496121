//! Each published value, declared once for Prometheus and for JSON.

use super::{Engine, HostSnapshot, directions};
use crate::text::printable;
use serde_json::{Map, Value, json};
use weft_metrics::{Cause, Flow, Peer, Rail, Source};

#[derive(Clone, Copy)]
enum Kind {
    Counter,
    Gauge,
}

/// A name, a kind, a line of help, and how to read the number from a `T`.
struct Field<T>(&'static str, Kind, &'static str, fn(&T) -> Value);

const HOST: &[Field<HostSnapshot>] = &[
    Field("engines", Kind::Gauge, "Engines whose counters were read.", |host| {
        host.engines.len().into()
    }),
    Field("unreadable_engines", Kind::Gauge, "Engines whose counters could not be read.", |host| {
        host.problems.len().into()
    }),
];

const ENGINE: &[Field<Engine>] = &[Field(
    "snapshot_age_seconds",
    Kind::Gauge,
    "Time since the engine published. It grows while the process is stopped or has no connection.",
    |engine| engine.age.as_secs_f64().into(),
)];

const FLOW: &[Field<Flow>] = &[
    Field("messages", Kind::Counter, "Messages finished.", |flow| flow.messages.into()),
    Field("message_bytes", Kind::Counter, "Bytes of finished messages.", |flow| flow.bytes.into()),
    Field("failures", Kind::Counter, "Connections that ended with messages pending.", |flow| {
        flow.failures.into()
    }),
    Field(
        "peer_wait_seconds",
        Kind::Counter,
        "Time in which the peer had not made the matching call, summed over connections.",
        |flow| flow.waiting_for_peer.as_secs_f64().into(),
    ),
    Field(
        "wire_seconds",
        Kind::Counter,
        "Time in which bytes were on their way, summed over connections.",
        |flow| flow.on_the_wire.as_secs_f64().into(),
    ),
    Field("connections", Kind::Gauge, "Open connections.", |flow| flow.connections.into()),
    Field("pending_messages", Kind::Gauge, "Unfinished messages.", |flow| flow.pending.into()),
    Field("pending_bytes", Kind::Gauge, "Bytes of unfinished messages.", |flow| {
        flow.pending_bytes.into()
    }),
    Field(
        "stall_seconds",
        Kind::Gauge,
        "The longest that a connection has had requests and finished none.",
        |flow| flow.oldest.map_or(0.0, |wait| wait.time.as_secs_f64()).into(),
    ),
];

const RAIL: &[Field<Rail>] = &[
    Field("sent_bytes", Kind::Counter, "Payload bytes sent, replays included.", |rail| {
        rail.sent_bytes.into()
    }),
    Field("received_bytes", Kind::Counter, "Payload bytes received, replays included.", |rail| {
        rail.received_bytes.into()
    }),
    Field("retransmits", Kind::Counter, "Packets that the fabric sent again.", |rail| {
        rail.retransmits.into()
    }),
    Field(
        "bytes_before_compression",
        Kind::Counter,
        "The payload bytes that were sent compressed.",
        |rail| rail.bytes_before_compression.into(),
    ),
    Field(
        "bytes_after_compression",
        Kind::Counter,
        "What the bytes that were sent compressed came to on the wire.",
        |rail| rail.bytes_after_compression.into(),
    ),
    Field(
        "corrupt_frames",
        Kind::Counter,
        "Frames received with a bad checksum or authentication tag.",
        |rail| rail.corrupt_frames.into(),
    ),
    Field("losses", Kind::Counter, "Links lost while their connection was open.", |rail| {
        rail.losses.into()
    }),
    Field("failovers", Kind::Counter, "Losses after which another rail carried on.", |rail| {
        rail.failovers.into()
    }),
    Field("reconnects", Kind::Counter, "Links opened in place of lost ones.", |rail| {
        rail.reconnects.into()
    }),
    Field("links_up", Kind::Gauge, "Links that work.", |rail| rail.links_up.into()),
    Field(
        "links_down",
        Kind::Gauge,
        "Links that are lost, never opened or keep stopping.",
        |rail| rail.links_down.into(),
    ),
    Field(
        "links_slow",
        Kind::Gauge,
        "Links that are far slower than another to the peer.",
        |rail| rail.links_slow.into(),
    ),
    Field("links_lossy", Kind::Gauge, "Links that lose far more packets than another.", |rail| {
        rail.links_lossy.into()
    }),
    Field("links_mtu", Kind::Gauge, "Links that full-sized packets do not cross.", |rail| {
        rail.links_mtu.into()
    }),
];

/// The host's counters in Prometheus's text format.
///
/// The `prometheus` crate would merge series whose label values differ only in where one ends and
/// the next begins, as adjacent numbers can.
pub fn exposition(host: &HostSnapshot) -> String {
    let (mut engines, mut flows, mut rails) = (Vec::new(), Vec::new(), Vec::new());
    for engine in &host.engines {
        let Engine { source: Source { pid, descriptor }, snapshot, .. } = engine;
        let rank = snapshot.rank.map(|rank| format!(r#",rank="{rank}""#)).unwrap_or_default();
        let transport = escaped(&snapshot.transport);
        let own = format!(r#"pid="{pid}",engine="{descriptor}"{rank},transport="{transport}""#);
        for peer in &snapshot.peers {
            let name = escaped(&peer.name);
            let labels =
                |key, value| format!(r#"{{{own},peer="{name}",{key}="{}"}}"#, escaped(value));
            flows.extend(directions(peer).map(|(way, flow)| (labels("direction", way), flow)));
            rails.extend(peer.rails.iter().map(|(device, rail)| (labels("rail", device), rail)));
        }
        engines.push((format!("{{{own}}}"), engine));
    }
    let mut text = String::new();
    write_families(&mut text, "weft", HOST, &[(String::new(), host)]);
    write_families(&mut text, "weft", ENGINE, &engines);
    write_families(&mut text, "weft", FLOW, &flows);
    write_families(&mut text, "weft_rail", RAIL, &rails);
    text
}

fn write_families<T>(
    text: &mut String,
    prefix: &str,
    fields: &[Field<T>],
    series: &[(String, &T)],
) {
    for Field(name, kind, help, read) in fields.iter().filter(|_| !series.is_empty()) {
        let (name, kind) = match kind {
            Kind::Counter => (format!("{prefix}_{name}_total"), "counter"),
            Kind::Gauge => (format!("{prefix}_{name}"), "gauge"),
        };
        *text += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
        text.extend(series.iter().map(|(labels, of)| format!("{name}{labels} {}\n", read(of))));
    }
}

/// A label's value, which is also safe on a terminal. Different names stay different.
fn escaped(name: &str) -> String {
    printable(&name.replace('\\', r"\\")).replace('\\', r"\\").replace('"', r#"\""#)
}

/// The host's counters as a JSON document.
pub fn document(host: &HostSnapshot) -> Value {
    let engine = |engine: &Engine| {
        let Engine { source, snapshot, .. } = engine;
        let others = [
            ("pid", source.pid.into()),
            ("engine", source.descriptor.into()),
            ("rank", snapshot.rank.into()),
            ("transport", snapshot.transport.as_str().into()),
            ("peers", snapshot.peers.iter().map(peer).collect()),
        ];
        object(ENGINE, engine, others)
    };
    let engines: Value = host.engines.iter().map(engine).collect();
    json!({ "engines": engines, "problems": host.problems })
}

fn peer(peer: &Peer) -> Value {
    let flow = |flow: &Flow| {
        let oldest = flow.oldest.map(|wait| {
            let waits_for = match wait.cause {
                Cause::Peer => "peer",
                Cause::Wire => "wire",
                Cause::Path => "path",
            };
            json!({ "after_messages": wait.after_messages, "waits_for": waits_for })
        });
        object(FLOW, flow, [("oldest", oldest.into())])
    };
    let rail = |(device, rail): &(String, _)| object(RAIL, rail, [("name", json!(device))]);
    let rails: Value = peer.rails.iter().map(rail).collect();
    json!({ "name": peer.name, "send": flow(&peer.send), "receive": flow(&peer.receive), "rails": rails })
}

fn object<T, const N: usize>(fields: &[Field<T>], of: &T, others: [(&str, Value); N]) -> Value {
    let numbers = fields.iter().map(|Field(name, _, _, read)| (*name, read(of)));
    numbers.chain(others).map(|(name, value)| (name.into(), value)).collect::<Map<_, _>>().into()
}
