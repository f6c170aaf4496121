//! Several communicators in one process, together and in turn.

use super::{Case, required, robust};
use crate::flow::exercise;
use crate::rig::{Checked, Net, Rig, Stop, ensure};
use std::time::{Duration, Instant};
use std::{fs, thread};
use weft_core::Context;
use weft_foreign::CallQuirks;

pub const CASES: &[Case] = &[
    required(
        "two-contexts",
        two_contexts,
        "finalizing one context leaves another's connections working",
        "destroying one communicator breaks the process's other ones",
    ),
    required(
        "reload",
        reload,
        "the library can be unloaded, loaded again and used",
        "NCCL unloads it after the last communicator, so the process crashes, or the next \
         communicator falls back to sockets",
    )
    .in_own_process(),
    robust(
        "descriptor-leaks",
        |rig| leaks(rig, "descriptors", "/proc/self/fd"),
        "closed connections and contexts leave no descriptors behind",
        "a job that keeps making communicators runs out of descriptors",
    )
    .in_own_process(),
    robust(
        "thread-leaks",
        |rig| leaks(rig, "threads", "/proc/self/task"),
        "closed connections and contexts leave no threads behind",
        "a job that keeps making communicators gathers threads until it cannot start one",
    )
    .in_own_process(),
];

fn two_contexts(rig: &Rig<'_>) -> Checked {
    let first = rig.open()?;
    if !first.has_contexts() {
        return Err(Stop::Skip("contexts exist from ABI v11"));
    }
    let second = rig.open()?;
    let survivor = rig.pair(&second)?;
    rig.on_pair(first, |_, pair| exercise(rig, pair))?;
    exercise(rig, &survivor)?;
    rig.close(survivor);
    rig.on_pair(second, |_, pair| exercise(rig, pair))
}

fn reload(rig: &Rig<'_>) -> Checked {
    for _round in 0..3 {
        let library = rig.library()?;
        let net = rig.start(&library, CallQuirks::default())?;
        // Later releases unload too, but they bind the newest table.
        if let Net::Plugin(plugin) = &net
            && [6, 7, 10].contains(&plugin.abi())
            && library.versions().last() != Some(&plugin.abi())
        {
            return Err(Stop::Skip("the releases that bind this ABI keep the library loaded"));
        }
        rig.on_pair(net, |_, pair| exercise(rig, pair))?;
        rig.step("unloading the library");
        // SAFETY: everything that was started from it is closed.
        unsafe { library.unload() };
        // A thread that was left running faults when it next wakes.
        thread::sleep(rig.moment() / 2);
    }
    Ok(())
}

/// Fails if the entries of `directory` grow by one or more for each communicator.
fn leaks(rig: &Rig<'_>, things: &str, directory: &str) -> Checked {
    const ROUNDS: usize = 6;
    let count = || fs::read_dir(directory).map(Iterator::count).context(|| directory.to_owned());
    let communicate = |net: &Net| {
        rig.pairs(net, 2)?
            .into_iter()
            .try_for_each(|pair| exercise(rig, &pair).map(|()| rig.close(pair)))
    };
    let lasting = rig.open()?;
    let round = || {
        if !lasting.has_contexts() {
            return communicate(&lasting);
        }
        let net = rig.open()?;
        communicate(&net)?;
        rig.finish(net)
    };
    // What is made once, on first use, is no leak.
    round()?;
    let before = count()?;
    (0..ROUNDS).try_for_each(|_| round())?;
    rig.step(format!("waiting for {things} to go"));
    let start = Instant::now();
    while count()? >= before + ROUNDS && start.elapsed() < rig.options.timeout / 2 {
        thread::sleep(Duration::from_millis(10));
    }
    let after = count()?;
    ensure!(
        after < before + ROUNDS,
        "{things} grew from {before} to {after} over {ROUNDS} rounds of two connections"
    );
    rig.finish(lasting)
}
