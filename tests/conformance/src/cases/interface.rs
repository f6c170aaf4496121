//! The variations in NCCL's calls that only the C interface has.

use super::{Case, required, robust};
use crate::flow::{Flow, exercise};
use crate::rig::{Checked, Net, Rig, Stop, ensure};
use crate::traffic::{DEPTH, Message};
use weft_core::ErrorKind;
use weft_foreign::CallQuirks;

pub const CASES: &[Case] = &[
    required(
        "outputs",
        outputs,
        "isend, irecv and test always store their outputs, and a send gets one size",
        "NCCL clears none of them: it polls a stale request, or takes a pending one for done",
    ),
    required(
        "null-sizes",
        null_sizes,
        "test accepts NULL for its sizes",
        "NCCL's bootstrap, and the sends of older releases, pass NULL, so the process crashes",
    ),
    required(
        "optional-completion",
        optional_completion,
        "a receive marked as needing no completion still delivers, and can be tested",
        "NCCL marks every LL and LL128 receive so, and small collectives hang",
    ),
    robust(
        "null-close",
        null_close,
        "closeSend and closeRecv accept NULL",
        "after a failed set-up NCCL closes what never opened, so it crashes or skips its clean-up",
    ),
    robust(
        "fused-device",
        fused_device,
        "a device from makeVDevice takes the next index and carries messages",
        "NCCL 2.24 to 2.26 use only such devices, and later releases use them for multi-port cards",
    ),
];

fn start(rig: &Rig<'_>, adjust: impl FnOnce(&mut CallQuirks)) -> Checked<Net> {
    let mut quirks = CallQuirks::default();
    adjust(&mut quirks);
    rig.start(&rig.library()?, quirks)
}

fn outputs(rig: &Rig<'_>) -> Checked {
    rig.on_pair(start(rig, |quirks| quirks.dirty_outputs = true)?, |_, pair| {
        let mut flow = Flow::new(rig, pair, &[Message::of(rig.size(100_000)); 2 * DEPTH])?;
        // With no receive, sends are declined or stay pending: the paths that forget an output.
        rig.step("offering sends before any receive");
        (0..4 * DEPTH).try_for_each(|_| flow.advance_sender(pair).map(drop))?;
        flow.run(rig, pair, "sending and receiving")?;
        flow.release(rig, pair)
    })
}

fn null_sizes(rig: &Rig<'_>) -> Checked {
    rig.on_pair(start(rig, |quirks| quirks.null_sizes = true)?, |_, pair| exercise(rig, pair))
}

fn optional_completion(rig: &Rig<'_>) -> Checked {
    let net = start(rig, |quirks| quirks.optional_completion = true)?;
    if matches!(&net, Net::Plugin(plugin) if plugin.abi() < 9) {
        return Err(Stop::Skip("the mark exists from ABI v9"));
    }
    rig.on_pair(net, |_, pair| {
        let messages = [16, 4096, 65_536].map(|len| Message::of(rig.size(len)));
        let mut flow = Flow::new(rig, pair, &messages)?;
        flow.sink.checks_at_completion = false;
        flow.run(rig, pair, "sending into marked receives")?;
        // Such a receive may be reported done before its data lands.
        rig.step("waiting for the data of marked receives");
        let landed = |index: &usize| flow.sink.verify(*index).is_ok();
        let waited = rig.until(messages.len(), || Ok((0..messages.len()).filter(landed).count()));
        (0..messages.len()).try_for_each(|index| flow.sink.verify(index))?;
        waited?;
        flow.release(rig, pair)
    })
}

fn null_close(rig: &Rig<'_>) -> Checked {
    let net = start(rig, |_| {})?;
    if let Net::Plugin(plugin) = &net {
        rig.step("closing NULL");
        plugin.close_null()?;
    }
    rig.finish(net)
}

fn fused_device(rig: &Rig<'_>) -> Checked {
    let net = rig.open()?;
    let before = net.devices().len();
    rig.step("calling makeVDevice");
    let fused = match net.fuse(&[rig.options.receive_device]) {
        Err(refusal) if refusal.kind() == ErrorKind::Usage => {
            rig.finish(net)?;
            return Err(Stop::Skip("it does not fuse devices"));
        }
        result => result?,
    };
    let after = net.devices().len();
    ensure!(fused < after, "makeVDevice returned device {fused}, and there are {after}");
    ensure!(fused == before || after == before, "device {fused} is not the next, {before}");
    let rig = rig.receiving_on(fused);
    rig.on_pair(net, |_, pair| exercise(&rig, pair))
}
