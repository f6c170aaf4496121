//! The two ends of a connection: each joins a flow to its links, behind one lock that the caller
//! and the service thread share.

mod cell;
mod deferring;
mod flags;
mod flushes;
mod leaving;
mod life;
mod meter;
mod outage;
mod receiving;
mod sending;

pub use cell::{Opened, Tended};
pub use life::LONG_WAIT;
pub use receiving::Receiving;
pub use sending::Sending;

use crate::flow::{Activity, Loan, Unfinished};
use crate::status::RailView;
use crate::wire::greeting::{Greeting, Introduction};
use crate::wire::record::{Generations, MAX_CONTROL_RECORD, Record};
use flags::Flags;
use leaving::Debt;
use life::Life;
use std::sync::Mutex;
use std::time::Duration;
use weft_core::fabric::{Fabric, Link, Posted};
use weft_core::transport::{MAX_GROUP, Request};
use weft_core::wire::Writer;
use weft_core::{DeviceId, Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Sender,
    Receiver,
}

/// What the switchboard passes to an open connection.
pub enum Arrival<L> {
    Link { link: L, device: DeviceId, rail: usize, generation: u32 },
    Knock(Generations),
}

/// The part of a connection that others reach without its lock.
pub struct Mailbox<F: Fabric> {
    pub arrivals: Mutex<Vec<Arrival<F::Link>>>,
    introduction: Introduction,
    flags: Flags,
}

impl<F: Fabric> Mailbox<F> {
    pub fn is_open(&self) -> bool {
        self.flags.is_open()
    }

    pub fn ring(&self) {
        self.flags.set_unsettled(true);
    }

    pub fn welcome(&self) -> Greeting {
        Greeting::Welcome { opened: false, host: self.introduction.clone() }
    }
}

/// What a [`cell`] needs of either end.
pub trait End: Send + 'static {
    type Fabric: Fabric;

    fn life(&mut self) -> &mut Life<Self::Fabric>;
    /// Does the periodic work: redials, polls every link, sends what is owed.
    fn tick(&mut self, now: Duration);
    fn test(&mut self, request: Request, sizes: &mut [usize; MAX_GROUP]) -> Result<Option<usize>>;
    /// The caller's buffers that may yet be touched.
    fn loans(&self) -> impl Iterator<Item = &Loan>;
    /// Offers `record` to the control link, with no second try.
    fn last_word(&mut self, record: Record<'_>);
    /// Gives every link up. The caller's memory is free once they have all closed.
    fn drop_links(&mut self);
    /// Fixes what this end must deliver before its process may exit, and sends what the peer
    /// would otherwise wait for.
    fn begin_leaving(&mut self);
    /// What the peer would lose if this process exited now.
    fn debt(&self) -> Debt;
    /// Whether every link that it wants is in use, so that no handshake needs hurrying.
    fn is_at_rest(&self) -> bool;
    fn activity(&self) -> Activity;
    fn unfinished(&self) -> Unfinished;
    fn rails(&self) -> impl Iterator<Item = RailView<'_, <Self::Fabric as Fabric>::Link>>;

    /// How many sends have completed that the peer's host is not known to have received.
    fn lost_sends(&self) -> u64 {
        0
    }

    /// Ends the connection for good. Requests that are not done report `error`.
    #[cold]
    fn fail(&mut self, error: Error) {
        self.drop_links();
        if self.life().failure.is_none() {
            leaving::warn_of_loss(self.lost_sends(), self.life(), &error);
        }
        self.life().end(error);
    }

    /// Ends the connection because of something in its flow, and tells the peer if that helps.
    #[cold]
    fn fault(&mut self, fault: crate::flow::Fault) {
        if let crate::flow::Fault::Oversize { len, room } = fault {
            self.last_word(Record::Oversize { len, room });
        }
        let error = self.life().explain(fault);
        self.fail(error);
    }
}

/// Sends one record as a note of its own.
fn tell_record(link: &mut impl Link, record: Record<'_>) -> Result<Posted> {
    let mut note = [0; MAX_CONTROL_RECORD];
    let mut writer = Writer::new(&mut note);
    record.write(&mut writer);
    link.tell(writer.written())
}

/// Sends one record at once, if the link can. A failure shows at the link's next poll.
fn mention(link: &mut impl Link, record: Record<'_>) {
    let _ = tell_record(link, record).and_then(|_| link.push());
}
