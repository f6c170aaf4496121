//! Registration, and when the subject may touch a buffer.

use super::{Case, required};
use crate::Pattern;
use crate::flow::Flow;
use crate::rig::{Checked, Pair, Rig, ensure};
use crate::traffic::{Arena, DEPTH, Message};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use weft_core::transport::Connection;
use weft_core::{Memory, MemoryKind};

pub const CASES: &[Case] = &[
    required(
        "buffer-reuse",
        buffer_reuse,
        "a send buffer is not read after its send is done",
        "the GPU refills the slot at once, so the peer silently gets the next step's data",
    ),
    required(
        "late-write",
        late_write,
        "a receive buffer is not written after its receive is done, or after deregMr",
        "NCCL has reused or freed that memory, so results or the heap are silently corrupted",
    ),
    required(
        "polled-buffer",
        polled_buffer,
        "a receive buffer never shows scratch data, or a word's flag before its data",
        "in the LL protocols the GPU reads the buffer while it fills, and takes what it sees",
    ),
    required(
        "overlapping-registrations",
        overlapping_registrations,
        "ranges that repeat, nest or share a page can be registered and released in any order",
        "NCCL registers one pool with many connections, so set-up or a later transfer fails",
    ),
    required(
        "register-during-traffic",
        register_during_traffic,
        "a second thread can register and deregister while data moves",
        "NCCL's service thread does so with no lock, so jobs crash now and then",
    ),
];

fn buffer_reuse(rig: &Rig<'_>) -> Checked {
    rig.on_pair(rig.open()?, |_, pair| {
        let messages = [8, 1024, 65_536, 1 << 20, 4 << 20].map(|len| Message::of(rig.size(len)));
        let mut flow = Flow::new(rig, pair, &messages)?;
        flow.source.reuses_buffers = true;
        rig.step("overwriting each send buffer once its send is done");
        // With the receiver late, a send that is done too early has not been delivered.
        rig.linger(|| flow.advance_sender(pair).map(drop))?;
        flow.run(rig, pair, rig.last_step())?;
        flow.release(rig, pair)
    })
}

fn late_write(rig: &Rig<'_>) -> Checked {
    let net = rig.open()?;
    let pair = rig.pair(&net)?;
    let messages = [8, 65_536, 1 << 20].map(|len| Message::of(rig.size(len)));
    let (mut first, mut second) =
        (Flow::new(rig, &pair, &messages)?, Flow::new(rig, &pair, &messages)?);
    first.run(rig, &pair, "sending three messages")?;
    first.blank();
    second.run(rig, &pair, "sending three more")?;
    first.ensure_blank("after its receive was done")?;
    second.release(rig, &pair)?;
    first.deregister_source(&pair)?;
    first.deregister_sink(&pair)?;
    rig.close(pair);
    thread::sleep(rig.moment());
    first.ensure_blank("after deregMr")?;
    rig.finish(net)
}

/// Reads the aligned buffer at `address` once, a word at a time, as the GPU does.
fn look(address: usize, expected: &[u8]) -> Checked {
    let words = std::ptr::with_exposed_provenance::<u64>(address);
    for (index, expected) in expected.as_chunks::<8>().0.iter().enumerate() {
        // SAFETY: the buffer is mapped and as long as `expected`. The subject may be writing it,
        // which is the point, so the load is volatile.
        let word = unsafe { words.add(index).read_volatile() }.to_ne_bytes();
        if word != *expected && word != [Pattern::BLANK; 8] {
            let at = 8 * index;
            let honest = (0..8).all(|byte| [expected[byte], Pattern::BLANK].contains(&word[byte]));
            ensure!(honest, "the buffer showed scratch data at offset {at}");
            ensure!(word[4..] != expected[4..], "a flag showed before its data at offset {at}");
        }
    }
    Ok(())
}

fn polled_buffer(rig: &Rig<'_>) -> Checked {
    rig.on_pair(rig.open()?, |_, pair| {
        for len in [16, 4096, 65_536].repeat(4).into_iter().map(|len| rig.size(len)) {
            let mut flow = Flow::new(rig, pair, &[Message::of(len)])?;
            let (offset, mut expected) = (flow.sink.plan.place(0).1, vec![0; len]);
            flow.sink.plan.pattern(0).write(&mut expected);
            let buffer = flow.sink.arena.pages.at(offset, len).expose_provenance();
            beside(
                || look(buffer, &expected),
                || flow.run(rig, pair, format!("sending {len} bytes into a watched buffer")),
            )?;
            flow.release(rig, pair)?;
        }
        Ok(())
    })
}

fn ends(pair: &Pair) -> [&dyn Connection; 2] {
    [&**pair.sender, &**pair.receiver]
}

fn overlapping_registrations(rig: &Rig<'_>) -> Checked {
    rig.on_pair(rig.open()?, |_, pair| {
        let mut flow = Flow::new(rig, pair, &[64, 20_000].map(|len| Message::of(rig.size(len))))?;
        rig.step("registering ranges that overlap");
        for (arena, own) in
            [&mut flow.source.arena, &mut flow.sink.arena].into_iter().zip(ends(pair))
        {
            let part = |offset, len| Memory::host(arena.pages.at(offset, len), len);
            let ranges = [arena.pages.memory(), part(1, 100), part(301, 100), part(4000, 9000)];
            // SAFETY: the arena outlives these registrations. Each is ended once, on its own
            // connection, and the one that takes the place of the first is ended with the flow.
            unsafe {
                for end in ends(pair) {
                    let regions = ranges.map(|range| end.register(range));
                    regions.into_iter().try_for_each(|region| end.deregister(region?))?;
                }
                let second = own.register(arena.pages.memory())?;
                own.deregister(std::mem::replace(&mut arena.region, second))?;
            }
        }
        flow.run(rig, pair, "using a registration whose twin has ended")?;
        flow.release(rig, pair)
    })
}

fn register_during_traffic(rig: &Rig<'_>) -> Checked {
    rig.on_pair(rig.open()?, |_, pair| {
        let message = |index: usize| Message::of(rig.size([64, 64, 20_000][index % 3]));
        let messages: Vec<_> = (0..16 * DEPTH).map(message).collect();
        for _round in 0..3 {
            // NCCL has one service thread, so only the data calls race with the registrar.
            let mut flow = Flow::new(rig, pair, &messages)?;
            // SAFETY: the connection is the arena's own.
            let cycle = |end| unsafe { Arena::new(end, 1, MemoryKind::Host)?.free(end) };
            let register = || Ok(ends(pair).into_iter().try_for_each(cycle)?);
            beside(register, || flow.run(rig, pair, "sending, as another thread calls regMr"))?;
            flow.release(rig, pair)?;
        }
        Ok(())
    })
}

/// Repeats `background` on another thread from before `foreground` starts until it ends.
fn beside(
    background: impl Fn() -> Checked + Sync,
    foreground: impl FnOnce() -> Checked,
) -> Checked {
    let (started, finished) = (AtomicBool::new(false), AtomicBool::new(false));
    thread::scope(|scope| {
        let other = scope.spawn(|| {
            started.store(true, Relaxed);
            loop {
                background()?;
                if finished.load(Relaxed) {
                    return Ok(());
                }
                thread::yield_now();
            }
        });
        while !started.load(Relaxed) {
            thread::yield_now();
        }
        let result = foreground();
        finished.store(true, Relaxed);
        result.and(other.join().expect("the cases do not panic"))
    })
}
