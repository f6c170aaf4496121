//! Connects a group in which each rank has published the handle of one listener.
//!
//! A listener yields one connection, which is enough for a ring. Each rank then listens for each of
//! its peers, and those handles go once round the ring.

use super::peers::{Peer, buffer};
use crate::schedule::halving;
use std::time::{Duration, Instant};
use weft_core::transport::{Connection, Handle, Listener, MAX_GROUP, Region, Transport};
use weft_core::{Context, DeviceId, Memory, Qos, Result, error};

/// The rank that a handle is for, and the handle.
const RECORD: usize = size_of::<u32>() + size_of::<Handle>();

/// How one rank joins a group.
pub struct Member<'a> {
    /// What carries the group's messages.
    pub transport: &'a dyn Transport,
    /// The device on which it listens and connects.
    pub device: DeviceId,
    /// What its connections ask for.
    pub qos: Qos,
    /// Its number in the group.
    pub rank: usize,
    /// The handle that each rank has published, its own included.
    pub handles: &'a [Handle],
    /// How long joining may take in all.
    pub timeout: Duration,
}

/// The time by which a group must have formed.
pub struct Deadline {
    began: Instant,
    timeout: Duration,
}

impl Deadline {
    /// Each wait spins for this long before it starts to sleep, since a ring waits at every hop.
    const SPIN: Duration = Duration::from_micros(200);

    pub fn after(timeout: Duration) -> Self {
        Self { began: Instant::now(), timeout }
    }

    /// Polls until `is_over`.
    pub fn wait(&self, mut is_over: impl FnMut() -> Result<bool>) -> Result<()> {
        let waiting_since = Instant::now();
        while !is_over()? {
            if self.began.elapsed() > self.timeout {
                return Err(error!(
                    Remote,
                    "no answer within {:?}; look for an error on the other ranks, or raise \
                     WEFT_TIMEOUT",
                    self.timeout
                ));
            }
            if waiting_since.elapsed() < Self::SPIN {
                std::thread::yield_now();
            } else {
                std::thread::sleep(Self::SPIN);
            }
        }
        Ok(())
    }
}

/// A connection each way that is yet to be made.
struct Introduction {
    /// The rank that is dialled. Only in the ring does another one call back.
    rank: usize,
    handle: Handle,
    listener: Box<dyn Listener>,
}

impl Member<'_> {
    /// Connects to this rank's peers. `listener` is the one whose handle it has published.
    pub(super) fn connect(
        &self,
        listener: Box<dyn Listener>,
        deadline: &Deadline,
    ) -> Result<Vec<Peer>> {
        let ranks = halving::peers(self.rank, self.handles.len());
        if ranks.is_empty() {
            return Ok(Vec::new());
        }
        let (mut listeners, mut records) = (Vec::new(), Vec::new());
        for &rank in &ranks {
            let (listener, handle) =
                self.transport.listen(self.device).context(|| "cannot listen")?;
            listeners.push(listener);
            records.extend((rank as u32).to_le_bytes().into_iter().chain(handle));
        }
        let heard = self.circulate(listener, &records, deadline)?;
        let introduce = |(rank, listener)| match heard.iter().find(|(from, _)| *from == rank) {
            Some(&(_, handle)) => Ok(Introduction { rank, handle, listener }),
            None => Err(error!(
                Usage,
                "rank {rank} does not expect this rank; give every rank the same handles"
            )),
        };
        let introductions = ranks.into_iter().zip(listeners).map(introduce);
        self.open(introductions.collect::<Result<_>>()?, deadline)
    }

    /// Makes all the connections together, since no peer waits for another.
    fn open(&self, mut introductions: Vec<Introduction>, deadline: &Deadline) -> Result<Vec<Peer>> {
        let mut ends: Vec<_> = introductions.iter().map(|_| (None, None)).collect();
        let mut awaited = self.rank;
        let outcome = deadline.wait(|| {
            let mut are_open = true;
            for (introduction, (sender, receiver)) in introductions.iter_mut().zip(&mut ends) {
                let Introduction { rank, handle, listener } = introduction;
                let earlier = std::mem::replace(&mut awaited, *rank);
                if sender.is_none() {
                    *sender = self.transport.connect(self.device, handle, self.qos)?;
                }
                if receiver.is_none() {
                    *receiver = listener.accept()?;
                }
                if sender.is_some() && receiver.is_some() {
                    awaited = earlier;
                } else {
                    are_open = false;
                }
            }
            Ok(are_open)
        });
        if outcome.is_err() {
            introductions
                .iter()
                .for_each(|introduction| self.transport.abandon(&introduction.handle));
        }
        outcome.context(|| format!("cannot connect with rank {awaited}"))?;
        let peer = |(Introduction { rank, .. }, (sender, receiver))| {
            Some(Peer { rank, sender: sender?, receiver: receiver? })
        };
        Ok(introductions.into_iter().zip(ends).filter_map(peer).collect())
    }

    /// Passes every rank's `records` round the ring, and returns those for this rank, by origin.
    fn circulate(
        &self,
        listener: Box<dyn Listener>,
        records: &[u8],
        deadline: &Deadline,
    ) -> Result<Vec<(usize, Handle)>> {
        let ranks = self.handles.len();
        let room = (ranks.ilog2() as usize + 1) * RECORD;
        // It is declared before the ring, and so outlives it. Its halves take turns to receive.
        let mut memory = vec![0; 2 * room];
        memory[..records.len()].copy_from_slice(records);
        let start = memory.as_mut_ptr();
        let next = (self.rank + 1) % ranks;
        let introduction = Introduction { rank: next, handle: self.handles[next], listener };
        let ring = self.open(vec![introduction], deadline)?.remove(0);
        // SAFETY: the memory outlives the connections.
        let register =
            |end: &dyn Connection| unsafe { end.register(Memory::host(start, 2 * room)) };
        let regions = [register(&*ring.sender)?, register(&*ring.receiver)?];
        let (mut heard, mut len) = (Vec::new(), records.len());
        for hop in 1..ranks {
            let [from, to] = [hop - 1, hop].map(|turn| start.wrapping_add(turn % 2 * room));
            // SAFETY: the halves are apart, and nothing else uses them while the ring is open.
            let passed = unsafe { pass(&ring, regions, (from, len), (to, room), deadline) };
            len = passed.context(|| "cannot pass addresses round the group")?;
            // SAFETY: the receive has finished, and has filled this much of its half.
            let arrived = unsafe { std::slice::from_raw_parts(to, len) };
            for record in arrived.as_chunks::<RECORD>().0 {
                let &[a, b, c, d, handle @ ..] = record;
                if u32::from_le_bytes([a, b, c, d]) as usize == self.rank {
                    heard.push(((self.rank + ranks - hop) % ranks, handle));
                }
            }
        }
        Ok(heard)
    }
}

/// Sends one message along the `ring` while another arrives, and returns that one's length.
///
/// # Safety
/// The `regions` of the sender and the receiver must cover the buffers, which nothing else may use
/// until this succeeds or the ring is dropped.
unsafe fn pass(
    ring: &Peer,
    regions: [Region; 2],
    (from, len): (*mut u8, usize),
    (to, room): (*mut u8, usize),
    deadline: &Deadline,
) -> Result<usize> {
    let outgoing = buffer(from.expose_provenance(), len, 0, regions[0]);
    let incoming = buffer(to.expose_provenance(), room, 0, regions[1]);
    let (mut send, mut receive, mut is_sent, mut received) = (None, None, false, None);
    deadline.wait(|| {
        let mut sizes = [0; MAX_GROUP];
        match receive {
            // SAFETY: the caller lends the buffer for as long as the receive may use it.
            None => receive = unsafe { ring.receiver.receive(&[incoming]) }?,
            Some(_) if received.is_some() => {}
            Some(request) => received = ring.receiver.test(request, &mut sizes)?.map(|_| sizes[0]),
        }
        match send {
            // SAFETY: the caller lends the buffer for as long as the send may use it.
            None => send = unsafe { ring.sender.send(&outgoing) }?,
            Some(_) if is_sent => {}
            Some(request) => is_sent = ring.sender.test(request, &mut sizes)?.is_some(),
        }
        Ok(is_sent && received.is_some())
    })?;
    Ok(received.unwrap_or(0).min(room))
}
