//! Which receive a send fills, and progress with several in flight.

use super::messages::ensure_true_sizes;
use super::{Case, required, robust};
use crate::flow::{Flow, transfer};
use crate::rig::{Checked, Net, Pair, Rig, Stop};
use crate::traffic::{DEPTH, Message};
use weft_core::transport::MAX_RECEIVES;

pub const CASES: &[Case] = &[
    required(
        "order",
        order,
        "with eight in flight, small and large messages fill their receives in order",
        "steps of a collective swap places, and its result is silently wrong",
    ),
    required(
        "send-first",
        send_first,
        "sends offered before any receive are held or declined, and none is lost",
        "ranks do not wait for each other, so a job fails or hangs whenever its sender is ahead",
    ),
    required(
        "no-further-calls",
        no_further_calls,
        "once one end's requests are done, the other end finishes with no more calls from it",
        "NCCL makes no call while it has nothing in flight, so the peer waits for ever",
    ),
    required(
        "tags",
        tags,
        "each send of a grouped receive lands in the buffer with its tag",
        "all-to-all and send/receive deliver one peer's data as another's",
    ),
    required(
        "early-tag",
        early_tag,
        "a send whose tag belongs to a later receive is held or declined until its turn",
        "peers that share a connection run ahead of each other, so all-to-all fails or mixes data",
    ),
    robust(
        "repeated-tags",
        repeated_tags,
        "buffers of one group that share a tag are filled in order",
        "two operations with one peer in one group swap their data",
    ),
    robust(
        "full-queue",
        full_queue,
        "with 32 receives and their sends offered at once, it declines instead of failing",
        "NCCL's header allows this depth, though NCCL keeps to 8 requests for each peer",
    ),
];

/// Sizes on both sides of any likely limit for eager sends, in no order.
fn mixed(rig: &Rig<'_>, index: usize) -> Message {
    const LENS: [usize; 7] = [131_072, 16, 70_000, 8, 1024, 300_000, 9000];
    Message { room: rig.size(300_000), ..Message::of(rig.size(LENS[index % LENS.len()])) }
}

fn series(rig: &Rig<'_>, count: usize) -> Vec<Message> {
    (0..count).map(|index| mixed(rig, index)).collect()
}

fn order(rig: &Rig<'_>) -> Checked {
    rig.on_pair(rig.open()?, |_, pair| {
        // Enough to wrap any ring of requests or credits.
        transfer(rig, pair, &[Message::of(rig.size(32)); 600])?;
        transfer(rig, pair, &series(rig, 40))
    })
}

fn send_first(rig: &Rig<'_>) -> Checked {
    rig.on_pair(rig.open()?, |_, pair| {
        let mut flow = Flow::new(rig, pair, &series(rig, 3 * DEPTH))?;
        rig.step("offering sends before any receive");
        rig.linger(|| flow.advance_sender(pair).map(drop))?;
        flow.run(rig, pair, "receiving messages that were offered first")?;
        flow.release(rig, pair)
    })
}

fn no_further_calls(rig: &Rig<'_>) -> Checked {
    rig.on_pair(rig.open()?, |_, pair| {
        for len in [8, 65_536, 4 << 20].map(|len| rig.size(len)) {
            let mut flow = Flow::new(rig, pair, &[Message::of(len)])?;
            rig.step(format!("sending {len} bytes"));
            rig.until(1, || {
                flow.advance_receiver(pair)?;
                flow.advance_sender(pair)
            })?;
            // An end with nothing in flight makes no call.
            flow.run(rig, pair, format!("receiving {len} bytes whose send is done"))?;
            flow.release(rig, pair)?;
        }
        Ok(())
    })
}

/// Runs `body` with the largest group that the device takes, or skips the case.
fn with_groups(rig: &Rig<'_>, body: impl FnOnce(&Pair, usize) -> Checked) -> Checked {
    let net = rig.open()?;
    let widest = widest(rig, &net)?;
    if widest == 1 {
        rig.finish(net)?;
        return Err(Stop::Skip("maxRecvs is 1, so NCCL never groups receives"));
    }
    rig.on_pair(net, |_, pair| body(pair, widest))
}

fn widest(rig: &Rig<'_>, net: &Net) -> Checked<usize> {
    Ok(rig.device(net)?.max_recvs)
}

fn group(rig: &Rig<'_>, tags: impl IntoIterator<Item = usize>) -> Vec<Message> {
    let message = |(index, tag)| Message { tag: tag as i32, ..mixed(rig, index) };
    tags.into_iter().enumerate().map(message).collect()
}

fn run_groups(rig: &Rig<'_>, pair: &Pair, groups: &[Vec<Message>], step: String) -> Checked {
    let mut flow = Flow::grouped(rig, pair, groups)?;
    flow.run(rig, pair, step)?;
    flow.reports().try_for_each(ensure_true_sizes)?;
    flow.release(rig, pair)
}

fn tags(rig: &Rig<'_>) -> Checked {
    with_groups(rig, |pair, widest| {
        for width in 2..=widest {
            // Tags are ranks, so they are neither small nor dense.
            let mut group = group(rig, (0..width).map(|index| index * 1021));
            if width > 2 {
                group[1].len = 0;
            }
            run_groups(rig, pair, &[group], format!("filling a group of {width}, last tag first"))?;
        }
        Ok(())
    })
}

fn early_tag(rig: &Rig<'_>) -> Checked {
    with_groups(rig, |pair, _| {
        let tags: [&[usize]; 6] = [&[1], &[1, 2], &[3], &[2, 3], &[1], &[4, 1]];
        let groups = tags.map(|tags| group(rig, tags.iter().copied()));
        run_groups(rig, pair, &groups, "offering sends ahead of their groups".into())
    })
}

fn repeated_tags(rig: &Rig<'_>) -> Checked {
    with_groups(rig, |pair, widest| {
        let groups = [group(rig, (0..widest).map(|index| index / 2))];
        run_groups(rig, pair, &groups, "filling a group whose tags repeat".into())
    })
}

fn full_queue(rig: &Rig<'_>) -> Checked {
    rig.on_pair(rig.open()?, |net, pair| {
        let message = |tag| Message { tag: tag as i32, ..Message::of(rig.size(2000)) };
        let group: Vec<_> = (0..widest(rig, net)?).map(message).collect();
        let mut flow = Flow::grouped(rig, pair, &vec![group; 3 * MAX_RECEIVES])?;
        (flow.source.depth, flow.sink.depth) = (MAX_RECEIVES, MAX_RECEIVES);
        flow.run(rig, pair, format!("keeping {MAX_RECEIVES} receives in flight"))?;
        flow.release(rig, pair)
    })
}
