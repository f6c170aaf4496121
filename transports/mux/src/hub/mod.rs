//! One device's port, and the links that share it.

mod channel;
mod closing;
mod flushing;
mod grace;
mod pool;
mod progress;
mod reopening;
mod transfers;

use crate::frame::{Control, Frame, Header, Name, Tag};
use crate::watch::Signs;
use crate::{Buffer, Peer, Plan, Port, Slab, Start, Transfer, Work, longest_message};
use channel::{Channel, MAX_OUTGOING};
use flushing::Written;
use grace::Grace;
use pool::Pool;
use progress::Chore;
use reopening::{Backoff, Reopening};
use weft_core::wire::Writer;
use weft_core::{Error, Result, error, random_bytes};

/// The operations and completions for which there is room from the start.
const EXPECTED_OPS: usize = 1024;

/// Another port.
struct Contact {
    address: Vec<u8>,
    /// `None` once it is lost.
    peer: Option<Peer>,
    /// Counts the puts that finished with it. They show a live path while pings queue behind them.
    transfers: u64,
    /// Counts the times that it said, on a side channel, that writes to this port had finished.
    reports: u64,
    /// How many links lead to it.
    links: usize,
    /// It has let a close go unanswered, so that others need not wait as long.
    is_unresponsive: bool,
}

/// Why some work was started.
#[derive(Clone, Copy)]
enum Purpose {
    Message,
    Put {
        op: u32,
        stamp: u32,
    },
    /// The receive at the start of the buffer in this slot.
    Waiting(u8),
    /// Such a receive, after it was cancelled.
    Withdrawn,
    /// A receive for a part of the buffer in this slot.
    Announced(u8),
    /// The engine's flush with this `op`.
    Flush(u32),
}

struct Op {
    /// A message may outlive its link.
    link: Option<usize>,
    purpose: Purpose,
    work: Work,
    buffer: Buffer,
}

pub struct Hub<P> {
    // The port goes before the memory that it uses.
    pub port: P,
    /// For outgoing frames.
    frames: Pool,
    /// What the library fills in place of a buffer of up to `polled_bytes`.
    staging: Pool,
    polled_bytes: usize,
    pub channels: Slab<Channel>,
    ops: Slab<Op>,
    contacts: Vec<Contact>,
    /// The links whose backlog may not be empty.
    backlogged: Vec<usize>,
    chores: Vec<Chore>,
    transfer: Transfer,
    signals_writes: bool,
    /// What links that have been removed may have left unflushed.
    orphaned: Written,
    /// Why some of that could not be flushed.
    flush_failure: Option<Error>,
    /// How many receives wait for a put that may never come.
    waiting: usize,
    last_serial: u32,
    reopening: Option<Reopening>,
    backoff: Backoff,
    /// `None` beside other devices. Striping makes puts short, and a rail that drops only long
    /// packets must be left quickly.
    grace: Option<Grace>,
    /// How many links have been aborted with puts in doubt, since the endpoint opened.
    leftovers: usize,
}

impl<P: Port> Hub<P> {
    pub fn new(port: P, plan: &Plan) -> Result<Self> {
        // SAFETY: the port's field comes before theirs.
        let [frames, staging] = [longest_message(plan.eager_limit), plan.polled_bytes]
            .map(|size| unsafe { Pool::new(size) });
        let mut hub = Self {
            port,
            frames,
            staging,
            polled_bytes: plan.polled_bytes,
            channels: Slab::with_capacity(0),
            ops: Slab::with_capacity(EXPECTED_OPS),
            contacts: Vec::new(),
            backlogged: Vec::with_capacity(EXPECTED_OPS),
            chores: Vec::with_capacity(EXPECTED_OPS),
            transfer: plan.transfer,
            signals_writes: plan.signals_writes,
            orphaned: Written::default(),
            flush_failure: None,
            waiting: 0,
            last_serial: 0,
            reopening: None,
            backoff: Backoff::default(),
            grace: (plan.devices.len() == 1).then(|| Grace::new(plan.patience)),
            leftovers: 0,
        };
        hub.frames.grow(&mut hub.port).map(|()| hub)
    }

    /// Adds a link, which can be sent to at once and can send after [`join`](Self::join).
    pub fn add(&mut self, accepted: bool) -> Result<Name> {
        let secret = u32::from_le_bytes(random_bytes()?);
        let mut serials = (1..=Tag::SERIALS).map(|step| (self.last_serial + step) % Tag::SERIALS);
        let unused =
            |&serial: &u32| serial != 0 && self.channels.iter().all(|(_, c)| c.serial != serial);
        self.last_serial = serials.find(unused).ok_or_else(|| error!(System, "too many links"))?;
        let index = self.channels.insert(Channel::new(secret, self.last_serial, accepted));
        Ok(Name { index: index as u32, secret })
    }

    /// Tells `link` where its other end is.
    pub fn join(&mut self, link: usize, address: &[u8], remote: Name) -> Result<()> {
        self.channels[link].failure.clone().map_or(Ok(()), Err)?;
        let contact = self.contacts.iter().position(|contact| contact.address == address);
        let contact = contact.unwrap_or_else(|| {
            let address = address.to_vec();
            self.contacts.push(Contact {
                address,
                peer: None,
                transfers: 0,
                reports: 0,
                links: 0,
                is_unresponsive: false,
            });
            self.contacts.len() - 1
        });
        let peer = self.contacts[contact].peer.map_or_else(|| self.port.connect(address), Ok)?;
        self.contacts[contact].peer = Some(peer);
        self.contacts[contact].is_unresponsive = false;
        self.contacts[contact].links += 1;
        let channel = &mut self.channels[link];
        (channel.remote, channel.peer, channel.contact) = (remote, peer, Some(contact));
        Ok(())
    }

    pub fn signs_of_life(&mut self, link: usize) -> Signs {
        let channel = &mut self.channels[link];
        let contact = channel.contact.map(|contact| &self.contacts[contact]);
        Signs {
            frames: channel.heard,
            transfers: contact.map_or(0, |contact| contact.transfers),
            reports: contact.map_or(0, |contact| contact.reports),
            longest_queue: contact.map_or(0, |contact| (contact.links * MAX_OUTGOING) as u64),
            grace: self.grace.as_ref().map(|grace| grace.at(self.port.now())).unwrap_or_default(),
            misses_frame: channel.sequencer.has_gap(),
            misses_put: channel.misses_puts(),
            pending_flush: (channel.flushes > 0).then_some(channel.flushed),
        }
    }

    /// How many RMA writes `link` has finished. It wraps.
    pub fn finished_writes(&self, link: usize) -> u32 {
        let channel = &self.channels[link];
        if self.transfer == Transfer::Rma { channel.puts_sent() } else { 0 }
    }

    pub fn on_writes_reported(&mut self, link: usize) {
        self.channels[link].contact.inspect(|&contact| self.contacts[contact].reports += 1);
    }

    /// A link has been silent for half of the patience.
    pub fn on_silence(&mut self) {
        self.grace.iter_mut().for_each(|grace| grace.on_silence(self.port.now()));
    }

    pub fn ping(&mut self, link: usize) {
        let sent = self.channels[link].puts_sent();
        self.send(link, Frame::Control(Control::Ping { sent }));
    }

    /// Sends `frame` after the link's earlier ones. A failure shows in the link.
    #[inline]
    pub fn send(&mut self, link: usize, frame: Frame<'_>) {
        let channel = &mut self.channels[link];
        if channel.contact.is_none() {
            return;
        }
        let mut buffer = match self.frames.take(&mut self.port) {
            Ok(buffer) => buffer,
            Err(error) => return channel.fail(error),
        };
        // SAFETY: the buffer is initialised memory that is ours alone until it is started.
        let bytes = unsafe { std::slice::from_raw_parts_mut(buffer.address, buffer.len) };
        let writer = &mut Writer::new(bytes);
        Header { to: channel.remote, sequence: channel.next_sequence }.write(writer);
        frame.write(writer);
        buffer.len = writer.written().len();
        channel.next_sequence = channel.next_sequence.wrapping_add(1);
        let work = Work::Message(channel.peer);
        // SAFETY: the buffer is given back only when the operation ends.
        unsafe { self.submit(link, Purpose::Message, work, buffer) };
    }

    /// Starts `work`, or keeps it until the port has room. Returns its token.
    ///
    /// # Safety
    /// The buffer must stay valid until the operation ends, or until the link is removed.
    #[inline]
    unsafe fn submit(
        &mut self,
        link: usize,
        purpose: Purpose,
        work: Work,
        buffer: Buffer,
    ) -> usize {
        let token = self.ops.insert(Op { link: Some(link), purpose, work, buffer });
        *Self::tally(&mut self.channels[link], purpose) += 1;
        if !self.channels[link].backlog.is_empty() || !self.start(token) {
            self.channels[link].backlog.push_back(token);
            if !self.backlogged.contains(&link) {
                self.backlogged.push(link);
            }
        }
        token
    }

    #[inline]
    fn tally(channel: &mut Channel, purpose: Purpose) -> &mut usize {
        match purpose {
            Purpose::Message => &mut channel.messages,
            Purpose::Put { .. } => &mut channel.puts,
            Purpose::Flush(_) => &mut channel.flushes,
            Purpose::Waiting(_) | Purpose::Withdrawn | Purpose::Announced(_) => {
                &mut channel.receives
            }
        }
    }

    /// Offers an operation to the port. Returns false if it must be offered again.
    #[inline]
    fn start(&mut self, token: usize) -> bool {
        let Op { work, buffer, .. } = self.ops[token];
        // SAFETY: the promise made to `submit`.
        match unsafe { self.port.start(token, work, buffer) } {
            Ok(Start::Busy) => return false,
            Ok(Start::Pending) => {}
            Ok(Start::Done) => self.on_done(token, buffer.len, 0),
            Err(error) => self.on_failed(token, error),
        }
        true
    }

    fn start_backlogs(&mut self) {
        for position in (0..self.backlogged.len()).rev() {
            let link = self.backlogged[position];
            while let Some(token) = self.channels[link].backlog.pop_front() {
                if !self.start(token) {
                    self.channels[link].backlog.push_front(token);
                    break;
                }
            }
            if self.channels[link].backlog.is_empty() {
                self.backlogged.swap_remove(position);
            }
        }
    }

    /// Forgets an operation that the port no longer holds.
    #[inline]
    fn retire(&mut self, token: usize) -> Option<Op> {
        let op = self.ops.remove(token)?;
        if let Purpose::Message = op.purpose {
            self.frames.give_back(op.buffer);
        }
        let channel = &mut self.channels[op.link?];
        *Self::tally(channel, op.purpose) -= 1;
        if let Purpose::Waiting(slot) = op.purpose {
            self.waiting -= 1;
            if let Some(exposure) = &mut channel.exposures[usize::from(slot)] {
                exposure.waiting = None;
            }
        }
        Some(op)
    }
}
