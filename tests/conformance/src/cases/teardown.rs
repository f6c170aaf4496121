//! Closing, in good order and with requests pending.

use super::{Case, required, robust};
use crate::flow::{Flow, exercise};
use crate::rig::{Checked, Pair, Rig, Stop, close};
use crate::traffic::{DEPTH, Message};

pub const CASES: &[Case] = &[
    required(
        "sender-closes-first",
        sender_closes_first,
        "messages whose sends are done arrive even if the sender closes at once",
        "ranks do not wait for each other at the end, so the last collective fails now and then",
    ),
    required(
        "abort-pending",
        abort_pending,
        "with receives pending, deregMr and close succeed and other communicators carry on",
        "an error makes ncclCommAbort skip the rest of its clean-up, and a hang stops the recovery",
    ),
    required(
        "write-after-deregister",
        write_after_deregister,
        "a pending receive is not filled once deregMr has returned",
        "on abort NCCL frees its buffers straight after deregMr, so the heap is corrupted",
    ),
    robust(
        "abort-midway",
        abort_midway,
        "deregMr stops transfers that are under way",
        "an abort during traffic can corrupt freed memory; NCCL's own threaded sockets share this",
    ),
    robust(
        "peer-gone",
        peer_gone,
        "a receive whose sender has closed fails",
        "when one rank dies, the others hang until a watchdog ends them",
    ),
];

fn sender_closes_first(rig: &Rig<'_>) -> Checked {
    let net = rig.open()?;
    for len in [8, 65_536, 1 << 20].map(|len| rig.size(len)) {
        let pair = rig.pair(&net)?;
        let mut flow = Flow::new(rig, &pair, &[Message::of(len); 4])?;
        rig.step(format!("sending {len} bytes four times"));
        rig.until(4, || {
            flow.advance_receiver(&pair)?;
            // The sender gets more turns, so that it finishes as far ahead as it can.
            (0..3).try_for_each(|_| flow.advance_sender(&pair).map(drop))?;
            flow.advance_sender(&pair)
        })?;
        rig.step("closing the sender");
        flow.deregister_source(&pair)?;
        let Pair { sender, receiver } = pair;
        close(sender);
        rig.step(format!("receiving {len} bytes from a sender that has closed"));
        rig.until(4, || Ok(flow.sink.advance(&**receiver)?))?;
        // SAFETY: it is the flow's own receiver, and the flow ends here.
        unsafe { flow.sink.arena.free(&**receiver) }?;
        close(receiver);
    }
    rig.finish(net)
}

/// A flow whose receives are posted, and whose sends are not.
fn waiting_flow(rig: &Rig<'_>, pair: &Pair) -> Checked<Flow> {
    let messages =
        [64, 100_000].repeat(DEPTH / 2).into_iter().map(|len| Message::of(rig.size(len)));
    let mut flow = Flow::new(rig, pair, &messages.collect::<Vec<_>>())?;
    rig.step("posting receives that get no message");
    (0..DEPTH).try_for_each(|_| flow.advance_receiver(pair).map(drop))?;
    Ok(flow)
}

/// Keeps the sender going against a receiver that has given up, which may well fail it.
fn keep_sending(rig: &Rig<'_>, flow: &mut Flow, pair: &Pair) -> Checked {
    rig.step("sending to a receiver that has called deregMr");
    match rig.linger(|| flow.advance_sender(pair).map(drop)) {
        Err(Stop::Error(_)) => Ok(()),
        result => result,
    }
}

fn abort_pending(rig: &Rig<'_>) -> Checked {
    let net = rig.open()?;
    let (bystander, (pair, aborted)) = (rig.pair(&net)?, rig.pair_apart(&net)?);
    waiting_flow(rig, &pair)?.release(rig, &pair)?;
    rig.step("closing with receives pending");
    close(pair.receiver);
    close(pair.sender);
    exercise(rig, &bystander)?;
    rig.close(bystander);
    aborted.into_iter().chain([net]).try_for_each(|net| rig.finish(net))
}

fn write_after_deregister(rig: &Rig<'_>) -> Checked {
    let net = rig.open()?;
    let (pair, aborted) = rig.pair_apart(&net)?;
    let mut flow = waiting_flow(rig, &pair)?;
    rig.step("calling deregMr with receives pending");
    flow.deregister_sink(&pair)?;
    keep_sending(rig, &mut flow, &pair)?;
    flow.ensure_blank("after deregMr")?;
    flow.deregister_source(&pair)?;
    rig.close(pair);
    flow.ensure_blank("after deregMr, during the close")?;
    aborted.into_iter().chain([net]).try_for_each(|net| rig.finish(net))
}

fn abort_midway(rig: &Rig<'_>) -> Checked {
    let net = rig.open()?;
    let (pair, aborted) = rig.pair_apart(&net)?;
    let mut flow = Flow::new(rig, &pair, &[Message::of(rig.size(4 << 20)); DEPTH])?;
    rig.step("starting large transfers");
    rig.until(1, || flow.advance(&pair).map(|_| flow.sink.done))?;
    rig.step("calling deregMr during a transfer");
    flow.deregister_sink(&pair)?;
    flow.blank();
    keep_sending(rig, &mut flow, &pair)?;
    flow.ensure_blank("after deregMr")?;
    rig.step("freeing a send buffer after deregMr");
    flow.deregister_source(&pair)?;
    flow.source.arena.pages.revoke();
    rig.close(pair);
    flow.ensure_blank("after deregMr, during the close")?;
    aborted.into_iter().chain([net]).try_for_each(|net| rig.finish(net))
}

fn peer_gone(rig: &Rig<'_>) -> Checked {
    let net = rig.open()?;
    let pair = rig.pair(&net)?;
    exercise(rig, &pair)?;
    let mut flow = waiting_flow(rig, &pair)?;
    flow.deregister_source(&pair)?;
    let Pair { sender, receiver } = pair;
    close(sender);
    rig.step("waiting for an error from a receive whose sender has closed");
    // A receive that is reported done instead fails the check of its bytes.
    match rig.until(usize::MAX, || Ok(flow.sink.advance(&**receiver)?)) {
        Err(Stop::Error(_)) => {}
        result => return result,
    }
    // SAFETY: it is the flow's own receiver, and the flow ends here.
    unsafe { flow.sink.arena.free(&**receiver) }?;
    close(receiver);
    rig.finish(net)
}
