//! The bytes and sizes of single messages.

use super::connecting::{MANY_CONNECTIONS, UNUSED_LISTENER};
use super::{Case, required, robust};
use crate::flow::{Flow, Report, transfer};
use crate::rig::{Checked, Pair, Rig, Stop, ensure};
use crate::traffic::Message;

pub const CASES: &[Case] = &[
    required(
        "message",
        message,
        "one message arrives intact",
        "collectives give wrong results, fail or hang",
    )
    .foundation(),
    required(
        "sizes",
        sizes,
        "messages of every size and alignment arrive intact, with nothing written around them",
        "NCCL checks no data, so collectives silently give wrong results at some sizes",
    ),
    required(
        "zero-bytes",
        zero_bytes,
        "an empty message uses up a receive and completes at both ends",
        "NCCL sends empty messages whenever a rank's share is empty, and hangs waiting for them",
    ),
    required(
        "short-sends",
        short_sends,
        "a short message completes a larger receive and leaves the rest of it alone",
        "NCCL's receives are usually larger than their messages, so it hangs or reads stray bytes",
    ),
    required(
        "reported-sizes",
        reported_sizes,
        "any size that test reports is the message's, and a GPUDirect device reports them all",
        "NCCL flushes GPU memory according to the received sizes, and gives them to profilers",
    ),
    robust(
        "sizes-present",
        sizes_present,
        "test reports the size of every send and receive",
        "profilers see no bytes; with host memory NCCL has no other use for the sizes",
    ),
    robust(
        "oversize",
        oversize,
        "a send larger than its receive is an error, and nothing is written past the buffer",
        "ranks that disagree about a count get wrong results or a hang, and no error",
    ),
    MANY_CONNECTIONS,
    UNUSED_LISTENER,
];

fn message(rig: &Rig<'_>) -> Checked {
    rig.on_pair(rig.open()?, |_, pair| transfer(rig, pair, &[Message::of(rig.size(1024))]))
}

fn sizes(rig: &Rig<'_>) -> Checked {
    let largest = rig.options.max_bytes;
    let around = |shift: u32| [(1 << shift) - 1, 1 << shift, (1 << shift) + 1];
    // Thresholds between protocols tend to be powers of two; the rest are NCCL's own slot sizes.
    let mut lens: Vec<usize> = (1..=20).flat_map(around).collect();
    lens.extend([1000, 12_345, 614_400, (4 << 20) + 7, 4_915_200, largest]);
    lens.retain(|&len| len <= largest);
    lens.sort_unstable();
    lens.dedup();
    rig.on_pair(rig.open()?, |_, pair| {
        let message = |len| Message { skew: len % 7, ..Message::of(len) };
        lens.into_iter().try_for_each(|len| transfer(rig, pair, &[message(len)]))
    })
}

fn zero_bytes(rig: &Rig<'_>) -> Checked {
    let (empty, full) = (Message::of(0), Message::of(rig.size(100)));
    let roomy = Message { room: rig.size(512 << 10), ..empty };
    rig.on_pair(rig.open()?, |_, pair| {
        transfer(rig, pair, &[roomy])?;
        transfer(rig, pair, &[empty])?;
        transfer(rig, pair, &[full, empty, roomy, full, roomy, full])
    })
}

fn short_messages(rig: &Rig<'_>) -> Vec<Message> {
    let sizes = [(1, 2), (8, 1 << 20), (4097, 65_536), (65_536, 1 << 20), (700_001, 1 << 20)];
    let short = |(len, room)| Message { room: rig.size(room), ..Message::of(rig.size(len)) };
    sizes.map(short).into()
}

fn short_sends(rig: &Rig<'_>) -> Checked {
    rig.on_pair(rig.open()?, |_, pair| {
        short_messages(rig).into_iter().try_for_each(|message| transfer(rig, pair, &[message]))
    })
}

/// Moves full, short and empty messages, and shows each one's reported sizes to `judge`.
fn judge_sizes(rig: &Rig<'_>, pair: &Pair, judge: impl Fn(Report) -> Checked) -> Checked {
    let mut messages = short_messages(rig);
    messages.extend([0, 1, 4096, 300_000].map(|len| Message::of(rig.size(len))));
    let mut flow = Flow::new(rig, pair, &messages)?;
    flow.run(rig, pair, "sending full, short and empty messages")?;
    flow.reports().try_for_each(judge)?;
    flow.release(rig, pair)
}

pub fn ensure_true_sizes(report: Report) -> Checked {
    let Message { len, room, .. } = report.message;
    for (end, reported) in [("receive", report.received), ("send", report.sent)] {
        let size = reported.unwrap_or(len);
        ensure!(size == len, "wrong size: {size} for the {end} of {len} bytes into {room}");
    }
    Ok(())
}

fn reported_sizes(rig: &Rig<'_>) -> Checked {
    rig.on_pair(rig.open()?, |net, pair| {
        let flushes = rig.device(net)?.reaches_gpu();
        judge_sizes(rig, pair, |report| {
            let needed = flushes && report.message.len > 0;
            ensure!(!needed || report.received.is_some(), "test reported no size for a receive");
            ensure_true_sizes(report)
        })
    })
}

fn sizes_present(rig: &Rig<'_>) -> Checked {
    rig.on_pair(rig.open()?, |_, pair| {
        judge_sizes(rig, pair, |Report { message: Message { len, .. }, sent, received }| {
            ensure!(received.is_some(), "test reported no size for a receive of {len} bytes");
            ensure!(sent.is_some(), "test reported no size for a send of {len} bytes");
            Ok(())
        })
    })
}

fn oversize(rig: &Rig<'_>) -> Checked {
    let net = rig.open()?;
    for len in [rig.size(256), rig.size(1 << 20)] {
        let (pair, room) = (rig.pair(&net)?, len / 4);
        let mut flow = Flow::new(rig, &pair, &[Message { room, ..Message::of(len) }])?;
        let ending = flow.run(rig, &pair, format!("sending {len} bytes into a buffer of {room}"));
        let offset = flow.sink.plan.place(0).1;
        let overrun = !flow.is_blank(offset + room..offset + len);
        ensure!(!overrun, "a send of {len} bytes wrote past the end of a buffer of {room}");
        ensure!(flow.sink.done == 0, "{len} bytes were cut to fit {room}, with no error");
        if !matches!(ending, Err(Stop::Error(_))) {
            return ending;
        }
        flow.release(rig, &pair)?;
        rig.close(pair);
    }
    rig.finish(net)
}
