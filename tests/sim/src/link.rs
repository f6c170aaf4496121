use crate::key::{Key, Loan};
use crate::network::{Arrived, Network, State, Transfer, Wire};
use std::time::Duration;
use weft_core::fabric::{Event, Link, Posted, Put, Span, Target, WireCounts};
use weft_core::{Result, error};

/// How long a cable is cut before a link on it notices.
const PATIENCE: Duration = Duration::from_millis(500);

/// Work that a link has taken. Like a device's queue, it starts none until it is pushed.
enum Work {
    Note(Vec<u8>),
    Put(Transfer),
    Flush(u32),
}

/// One end of a simulated wire.
pub struct SimLink {
    network: Network,
    wire: u64,
    end: usize,
    has_told: bool,
    unpushed: Vec<Work>,
    cut_since: Option<Duration>,
    round_trip: Option<Duration>,
    copies_puts: bool,
    put_bytes: u64,
}

impl SimLink {
    pub(crate) fn new(
        network: &Network,
        wire: u64,
        end: usize,
        round_trip: Option<Duration>,
        copies_puts: bool,
    ) -> Self {
        Self {
            network: network.clone(),
            wire,
            end,
            has_told: false,
            unpushed: Vec::new(),
            cut_since: None,
            round_trip,
            copies_puts,
            put_bytes: 0,
        }
    }

    fn wire<'a>(&self, state: &'a mut State) -> &'a mut Wire {
        state.wires.get_mut(&self.wire).expect("a wire outlives both of its ends")
    }

    /// Any call may be the one that finds the wire broken.
    fn check(&self, state: &mut State) -> Result<()> {
        if self.wire(state).broken && state.by_chance(4) {
            return Err(error!(Remote, "the wire is broken"));
        }
        Ok(())
    }

    /// Takes `work`, unless the link chances to be busy.
    fn post(&mut self, may_refuse: bool, work: Work) -> Result<Posted> {
        let mut state = self.network.state();
        self.check(&mut state)?;
        if may_refuse && state.by_chance(8) {
            return Ok(Posted::Busy);
        }
        self.unpushed.push(work);
        Ok(Posted::Yes)
    }
}

// SAFETY: memory is touched only under the network's lock, and never through a dropped end.
unsafe impl Link for SimLink {
    type Key = Key;

    fn tell(&mut self, note: &[u8]) -> Result<Posted> {
        let may_refuse = std::mem::replace(&mut self.has_told, true);
        self.post(may_refuse, Work::Note(note.to_vec()))
    }

    unsafe fn expose(&mut self, slot: u8, buffer: Span<'_, Key>) -> Result<Target> {
        let mut state = self.network.state();
        let wire = self.wire(&mut state);
        let earlier = wire.exposed.insert(slot, Loan::new(&buffer, wire.cable).unwrap());
        assert!(earlier.is_none(), "slot {slot} was exposed again before it was withdrawn");
        Ok(Target { address: buffer.address.addr() as u64, key: self.wire })
    }

    fn withdraw(&mut self, slot: u8) {
        self.wire(&mut self.network.state()).exposed.remove(&slot);
    }

    unsafe fn put(&mut self, put: Put<'_, Key>) -> Result<Posted> {
        if put.target.key != self.wire {
            return Err(error!(Internal, "a put used a target of another link"));
        }
        let cable = self.wire(&mut self.network.state()).cable;
        let transfer = Transfer {
            op: put.op,
            source: Loan::new(&put.source, cable).unwrap(),
            destination: put.target.address as usize + put.offset,
            len: put.source.len,
            stamp: put.stamp,
            bytes: None,
            written: 0,
        };
        let posted = self.post(true, Work::Put(transfer))?;
        if posted == Posted::Yes {
            self.put_bytes += put.source.len as u64;
        }
        Ok(posted)
    }

    unsafe fn flush(&mut self, op: u32, _: Span<'_, Key>) -> Result<Posted> {
        self.post(true, Work::Flush(op))
    }

    fn push(&mut self) -> Result<bool> {
        let mut state = self.network.state();
        self.check(&mut state)?;
        let wire = self.wire(&mut state);
        for work in self.unpushed.drain(..) {
            let end = &mut wire.ends[self.end];
            match work {
                Work::Note(note) => end.outgoing.push_back(note),
                Work::Put(transfer) => wire.transfers.push(transfer),
                Work::Flush(op) => end.arrived.push_back(Arrived::Other(Event::Flushed(op))),
            }
        }
        Ok(true)
    }

    fn poll(&mut self, sink: &mut impl FnMut(Event<'_>)) -> Result<()> {
        let mut state = self.network.state();
        if std::mem::take(&mut state.panics_in_next_poll) {
            panic!("a scripted panic");
        }
        let cable = self.wire(&mut state).cable;
        let instant = state.rng.is_none() && !state.is_cut(cable);
        let wire = self.wire(&mut state);
        if !self.unpushed.is_empty() && !wire.broken {
            return Err(error!(Internal, "a batch of work was never pushed"));
        }
        if instant {
            wire.deliver_all();
        }
        let (arrived, failed) =
            (std::mem::take(&mut wire.ends[self.end].arrived), wire.ends[self.end].failed);
        drop(state);
        for arrival in &arrived {
            sink(match arrival {
                Arrived::Note(note) => Event::Note(note),
                Arrived::Other(event) => *event,
            });
        }
        if failed { Err(error!(Remote, "the wire is broken")) } else { Ok(()) }
    }

    fn tend(&mut self, now: Duration) -> Result<()> {
        let mut state = self.network.state();
        let cable = self.wire(&mut state).cable;
        self.cut_since = state.is_cut(cable).then(|| self.cut_since.unwrap_or(now));
        match self.cut_since {
            Some(since) if now > since + PATIENCE => Err(error!(Remote, "cable {cable} is silent")),
            _ => Ok(()),
        }
    }

    fn has_copied_puts(&self) -> bool {
        self.copies_puts
    }

    fn least_round_trip(&self) -> Option<Duration> {
        self.round_trip
    }

    /// It claims to halve every put.
    fn wire_counts(&self) -> WireCounts {
        let mut counts = WireCounts::default();
        counts.bytes_before_compression = self.put_bytes;
        counts.bytes_after_compression = self.put_bytes / 2;
        counts.corrupt_frames = self.wire(&mut self.network.state()).ends[self.end].corrupt_frames;
        counts
    }
}

impl Drop for SimLink {
    fn drop(&mut self) {
        self.network.state().drop_end(self.wire, self.end);
    }
}
