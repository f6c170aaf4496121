//! Both halves of checked traffic on one of a case's connections.

use crate::Pattern;
use crate::rig::{Checked, Pair, Rig, ensure};
use crate::traffic::{Message, Plan, Sink, Source};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use weft_core::MemoryKind;

pub struct Flow {
    pub source: Source,
    pub sink: Sink,
}

impl Flow {
    /// One receive for each message.
    pub fn new(rig: &Rig<'_>, pair: &Pair, messages: &[Message]) -> Checked<Self> {
        let groups: Vec<_> = messages.iter().map(|&message| vec![message]).collect();
        Self::grouped(rig, pair, &groups)
    }

    /// One receive for each group. Only the bytes are checked, so that the other faults each fail
    /// a case of their own.
    pub fn grouped(rig: &Rig<'_>, pair: &Pair, groups: &[Vec<Message>]) -> Checked<Self> {
        static NEXT_SEED: AtomicUsize = AtomicUsize::new(0);
        let count = groups.iter().map(Vec::len).sum();
        let plan = Plan::new(groups, NEXT_SEED.fetch_add(count, Ordering::Relaxed));
        rig.step("calling regMr");
        let kind = rig.options.memory;
        let mut source = Source::new(&**pair.sender, plan.clone(), kind)?;
        let mut sink = Sink::new(&**pair.receiver, plan, kind)?;
        sink.flushes = kind == MemoryKind::Cuda;
        (source.reuses_buffers, source.checks_sizes) = (false, false);
        (sink.reuses_buffers, sink.checks_sizes) = (false, false);
        Ok(Self { source, sink })
    }

    /// Returns the number of sends that are done.
    pub fn advance_sender(&mut self, pair: &Pair) -> Checked<usize> {
        Ok(self.source.advance(&**pair.sender)?)
    }

    /// Returns the number of messages that have arrived.
    pub fn advance_receiver(&mut self, pair: &Pair) -> Checked<usize> {
        Ok(self.sink.advance(&**pair.receiver)?)
    }

    /// Advances both ends, and returns the sum of both numbers.
    pub fn advance(&mut self, pair: &Pair) -> Checked<usize> {
        Ok(self.advance_receiver(pair)? + self.advance_sender(pair)?)
    }

    /// Advances both ends until all is done.
    pub fn run(&mut self, rig: &Rig<'_>, pair: &Pair, step: impl Into<String>) -> Checked {
        rig.step(step);
        rig.until(2 * self.sink.limit, || self.advance(pair))
    }

    /// Each message, with the sizes that `test` gave for its send and for its receive.
    pub fn reports(&self) -> impl Iterator<Item = Report> {
        let sizes = self.source.sizes.iter().zip(&self.sink.sizes);
        let report = |(&message, (&sent, &received))| Report { message, sent, received };
        self.sink.plan.messages().iter().zip(sizes).map(report)
    }

    pub fn deregister_source(&self, pair: &Pair) -> Checked {
        // SAFETY: a case does this once, with the flow's own pair, and then posts no send.
        Ok(unsafe { self.source.arena.deregister(&**pair.sender) }?)
    }

    pub fn deregister_sink(&self, pair: &Pair) -> Checked {
        // SAFETY: a case does this once, with the flow's own pair, and then posts no receive.
        Ok(unsafe { self.sink.arena.deregister(&**pair.receiver) }?)
    }

    pub fn release(self, rig: &Rig<'_>, pair: &Pair) -> Checked {
        rig.step("calling deregMr");
        // SAFETY: the pair is the flow's own, and the flow ends here.
        unsafe {
            self.source.arena.free(&**pair.sender)?;
            Ok(self.sink.arena.free(&**pair.receiver)?)
        }
    }

    /// Blanks every receive buffer. None may be in flight.
    pub fn blank(&self) {
        // SAFETY: the receives are all unposted, done or abandoned.
        unsafe { self.sink.arena.fill(Pattern::BLANK) };
    }

    pub fn is_blank(&self, range: Range<usize>) -> bool {
        // SAFETY: the cases ask only about bytes that the subject has no right to write.
        unsafe { self.sink.first_written(range) }.is_none()
    }

    /// Fails if anything was written since [`blank`](Self::blank).
    pub fn ensure_blank(&self, when: &str) -> Checked {
        let all = 0..self.sink.arena.pages.memory().len;
        ensure!(self.is_blank(all), "a receive buffer was written {when}");
        Ok(())
    }
}

pub struct Report {
    pub message: Message,
    pub sent: Option<usize>,
    pub received: Option<usize>,
}

/// Moves `messages`, with their own registrations.
pub fn transfer(rig: &Rig<'_>, pair: &Pair, messages: &[Message]) -> Checked {
    let mut flow = Flow::new(rig, pair, messages)?;
    let step = match messages {
        [Message { len, room, .. }] => format!("sending {len} bytes into a buffer of {room}"),
        _ => format!("sending {} messages", messages.len()),
    };
    flow.run(rig, pair, step)?;
    flow.release(rig, pair)
}

/// Moves one small and one large message, to show that a connection works.
pub fn exercise(rig: &Rig<'_>, pair: &Pair) -> Checked {
    transfer(rig, pair, &[64, 256 << 10].map(|len| Message::of(rig.size(len))))
}
