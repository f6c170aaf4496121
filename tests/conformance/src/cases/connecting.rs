//! Devices, and opening connections.

use super::{Case, required, robust};
use crate::flow::exercise;
use crate::rig::{Checked, Net, PendingPair, Rig, Stop, ensure};
use std::collections::HashSet;
use std::time::{Duration, Instant};
use weft_core::Device;

pub const CASES: &[Case] = &[
    required(
        "properties",
        properties,
        "every device has a name and complete, valid properties",
        "NCCL builds its topology from these values, and fails set-up or crashes on bad ones",
    ),
    robust(
        "unique-names",
        unique_names,
        "no two devices have the same name",
        "NCCL keys its topology by name, so it uses only one of them",
    ),
    required(
        "connect-nonblocking",
        connect_nonblocking,
        "connect returns at once, before the peer calls accept",
        "each rank connects before it accepts, on one thread, so the job deadlocks at start-up",
    )
    .foundation(),
    robust(
        "accept-nonblocking",
        accept_nonblocking,
        "accept returns at once, before the peer calls connect",
        "one late peer holds up all of a rank's other set-ups, and an abort cannot interrupt it",
    ),
    required(
        "connect",
        connect,
        "one thread can connect to itself, and close the listener straight after accept",
        "NCCL retries connect and accept with no timeout, so the job fails or hangs at start-up",
    )
    .foundation(),
];

/// The cases that need messages to work, and so come after them.
pub const MANY_CONNECTIONS: Case = required(
    "many-connections",
    many_connections,
    "16 connections that open together each reach their own listener",
    "NCCL sets up all channels at once, so data would reach the wrong channel or peer",
);

pub const UNUSED_LISTENER: Case = required(
    "unused-listener",
    unused_listener,
    "a listener can close without ever seeing a peer",
    "NCCL closes surplus listeners when channels share a connection, so set-up fails",
);

fn properties(rig: &Rig<'_>) -> Checked {
    let net = rig.open()?;
    ensure!(!net.name().is_empty(), "the plugin has no name");
    if let Net::Plugin(plugin) = &net {
        let faults = plugin.property_faults();
        ensure!(faults.is_empty(), "{}", faults.join("; "));
    }
    let devices = net.devices();
    ensure!(!devices.is_empty(), "there are no devices");
    for (index, device) in devices.iter().enumerate() {
        let name = &device.name;
        ensure!(!name.is_empty(), "device {index} has no name");
        ensure!(device.max_recvs >= 1, "{name} takes no receives");
        let members = &device.members;
        let exist = members.iter().all(|&member| member < devices.len());
        ensure!(exist, "{name} is made of devices {members:?}, of which some do not exist");
        if let Some(path) = &device.pci_path {
            let resolved = path.canonicalize().unwrap_or_else(|_| path.clone());
            let same_id = resolved.file_name() == path.file_name();
            ensure!(same_id, "{name}'s pciPath is not resolved: {}", path.display());
        }
    }
    rig.finish(net)
}

fn unique_names(rig: &Rig<'_>) -> Checked {
    let net = rig.open()?;
    let mut names = HashSet::new();
    for Device { name, .. } in net.devices() {
        ensure!(names.insert(name.clone()), "two devices have the name {name}");
    }
    rig.finish(net)
}

fn connect_nonblocking(rig: &Rig<'_>) -> Checked {
    returns_at_once(rig, "connect", "accept", |net, pending| pending.connect(rig, net))
}

fn accept_nonblocking(rig: &Rig<'_>) -> Checked {
    returns_at_once(rig, "accept", "connect", |_, pending| {
        pending.accept()?;
        ensure!(pending.receiver.is_none(), "accept returned a connection that nobody made");
        Ok(())
    })
}

/// Makes one end's calls while the other end makes none. Whether the connection then opens
/// is for the next case to judge.
fn returns_at_once(
    rig: &Rig<'_>,
    ours: &str,
    theirs: &str,
    call: impl Fn(&Net, &mut PendingPair) -> Checked,
) -> Checked {
    let net = rig.open()?;
    let mut longest = Duration::ZERO;
    // One slow call may be the scheduler's doing, or first-use work.
    for _attempt in 0..2 {
        let mut pending = rig.listen(&net)?;
        rig.step(format!("calling {ours} before the peer calls {theirs}"));
        longest = Duration::ZERO;
        rig.linger(|| {
            let start = Instant::now();
            call(&net, &mut pending)?;
            longest = longest.max(start.elapsed());
            Ok(())
        })?;
        if longest < rig.options.timeout / 10 {
            // An error from here on belongs to the later cases.
            if let Ok(pairs) = rig.meet(&net, vec![pending]) {
                pairs.into_iter().for_each(|pair| rig.close(pair));
                let _ = rig.finish(net);
            }
            return Ok(());
        }
    }
    Err(Stop::Fault(format!("{ours} blocked for {longest:.1?} before the peer called {theirs}")))
}

fn connect(rig: &Rig<'_>) -> Checked {
    rig.on_pair(rig.open()?, |_, _| Ok(()))
}

fn many_connections(rig: &Rig<'_>) -> Checked {
    let net = rig.open()?;
    for pair in rig.pairs(&net, 16)? {
        exercise(rig, &pair)?;
        rig.close(pair);
    }
    rig.finish(net)
}

fn unused_listener(rig: &Rig<'_>) -> Checked {
    let net = rig.open()?;
    let (mut before, used, mut after) = (rig.listen(&net)?, rig.listen(&net)?, rig.listen(&net)?);
    rig.step("closing a listener that has no peer");
    before.close_listener();
    let pair = rig.meet(&net, vec![used])?.remove(0);
    rig.step("closing a listener that has no peer");
    after.close_listener();
    exercise(rig, &pair)?;
    rig.close(pair);
    rig.finish(net)
}
